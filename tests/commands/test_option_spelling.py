import pytest

import gpumeth
from gpumeth.option_spelling import convert_flags
from gpumeth.registry import get_command


@pytest.mark.parametrize(
    ("command_name", "message", "expected"),
    [
        ("ewas", "Use --method permutation or t.", 'Use `method="permutation"` or t.'),
        ("ewas", "Raise --most-components.", "Raise `most_components`."),
        ("ewas", "Name it, as in --test case.", 'Name it, as in `test="case"`.'),
        ("ewas", 'Omit them with --where "age > 5".', 'Omit them with `where="age > 5"`.'),
        ("ewas", "It is more than --memory allows.", "It is more than `memory` allows."),
        ("ewas", "Give --missing-values=-9,-99.", 'Give `missing_values="-9,-99"`.'),
        ("ewas", "Add --permutations 500.", "Add `permutations=500`."),
        ("ewas", "Use --test --model.", "Use `test` `model`."),
        ("factors", "-k cannot be 0.", "`k` cannot be 0."),
        ("correct", "Give --overwrite to replace it.", "Give `overwrite=True` to replace it."),
        ("correct", "It conflicts with --no-protect.", "It conflicts with `protect=False`."),
        ("ewas", "Run `gpumeth qc S --where x`.", None),
        ("ewas", "Give --prefix to the import.", None),
        ("ewas", "a--test, d/--out and --out.csv do not exist.", None),
    ],
)
def test_convert_flags(command_name, message, expected):
    assert convert_flags(message, get_command(command_name), {}) == (expected or message)


def test_error_names_option_as_caller_wrote_it(cohort_store, cli, tmp_path):
    with pytest.raises(gpumeth.GpumethError, match=r"^`most_components` cannot be -1"):
        gpumeth.ewas(cohort_store, test="case", method="ewasher", most_components=-1)
    out = tmp_path / "out.csv"
    flags = ("--test", "case", "--method", "ewasher", "--most-components", -1, "--out", out)
    assert "--most-components cannot be -1" in cli("ewas", cohort_store, *flags).err
    pipeline = tmp_path / "pipeline.toml"
    pipeline.write_text(
        f'store = "{cohort_store}"\n[ewas]\ntest = "case"\nout = "{out}"\npooled = true\n'
    )
    assert "`pooled=true` does not apply" in cli("run", pipeline, "--check").err


def test_warning_names_option_as_caller_wrote_it(cohort_store, cli, caplog, tmp_path):
    gpumeth.select(cohort_store, by="sd-b", memory="1KB")
    assert "`memory`" in caplog.text
    flags = ("--by", "sd-b", "--memory", "1KB", "--out", tmp_path / "out.csv")
    assert "than --memory" in cli("select", cohort_store, *flags).err
