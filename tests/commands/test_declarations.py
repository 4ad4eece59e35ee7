"""Invariants of every command, which follow from its declaration."""

import inspect
import re

import pytest

import gpumeth
from gpumeth.registry import REQUIRED, list_commands

parametrize_commands = pytest.mark.parametrize("spec", list_commands(), ids=lambda spec: spec.name)
_OUTPUT_NAME_PATTERN = (
    r"(\w+_)?out|save|plots?|genes|bed|members(hips)?|context|tree|associations|truth"
)


def call_command(spec, **arguments):
    required_arguments = {
        name: "x.csv"
        for name, parameter in spec.parameters.items()
        if parameter.default is REQUIRED
    }
    return spec.function(**required_arguments | arguments)


def test_public_functions_are_registered_commands():
    functions = {f for name in gpumeth.__all__ if inspect.isfunction(f := getattr(gpumeth, name))}
    undeclared = functions - {spec.function for spec in list_commands()}
    assert undeclared == {gpumeth.open, gpumeth.factor_associations}


@parametrize_commands
def test_signature_and_docstring_list_all_parameters(spec):
    parameters = inspect.signature(spec.function).parameters
    assert list(parameters) == list(spec.parameters)
    assert all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values())
    assert re.findall(r"(?m)^(\w+) : ", spec.function.__doc__) == list(parameters)
    assert "\n\nReturns\n-------\n" in spec.function.__doc__


@parametrize_commands
def test_command_rejects_unknown_keyword(spec):
    with pytest.raises(gpumeth.GpumethError, match="has no 'modle'"):
        call_command(spec, modle="age")


def test_unknown_keyword_error_suggests_closest_match():
    with pytest.raises(gpumeth.GpumethError, match=r"ewas\(\) has no 'modle'. Did you mean model"):
        gpumeth.ewas("study.zarr", test="case", modle="age")


@parametrize_commands
def test_command_validates_choices_and_suffixes_first(spec, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, parameter in spec.parameters.items():
        if choices := parameter.option.choices:
            with pytest.raises(gpumeth.GpumethError, match="cannot be 'typo'"):
                call_command(spec, **{name: "typo"})
            assert [parameter.validate(choice.upper()) for choice in choices] == list(choices)
        if parameter.output_file and parameter.output_file.suffixes:
            with pytest.raises(gpumeth.GpumethError, match=r"result\.xyz must end in"):
                call_command(spec, **{name: "result.xyz"})
    assert not list(tmp_path.iterdir())


@parametrize_commands
def test_output_parameters_are_declared(spec):
    names = {name for name in spec.parameters if re.fullmatch(_OUTPUT_NAME_PATTERN, name)}
    undeclared = {name for name in names if not spec.parameters[name].output_file}
    assert undeclared == ({"out"} if spec.name in ("normalize", "correct") else set())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "option", "expected_message"),
    [
        ("select", 'by = "typo"', "`by` cannot be 'typo'"),
        ("cells", 'panel = "missing.csv"', "missing.csv, which does not exist"),
        ("clocks", 'clock = ["hannum", "missing.csv"]', "missing.csv, which does not exist"),
        ("factors", 'k = "many"', "`k` cannot be 'many'"),
        ("factors", 'controls = "missing.txt"', "missing.txt, which does not exist"),
        ("embed", 'where = "age >"', "is not a condition"),
        ("export", 'mask = "typo"', "`mask` cannot be 'typo'"),
        ("export", 'region = "missing.bed"', "missing.bed, which does not exist"),
        ("clocks", 'clock = ["Skin-Blood", "hannum"]', None),
        ("export", 'region = ["chr6:29,000-33,000", "X"]', None),
    ],
)
def test_pipeline_check_rejects_invalid_values(
    step, option, expected_message, cohort_store, tmp_path, cli
):
    pipeline_path = tmp_path / "pipeline.toml"
    pipeline_path.write_text(f"store = '{cohort_store}'\n[{step}]\nout = 'result.csv'\n{option}\n")
    result = cli("run", pipeline_path, "--check")
    if expected_message:
        assert (result.code, expected_message in result.err) == (2, True), result.err
    else:
        assert (result.code, result.out.split()) == (0, [step, "checked"])
