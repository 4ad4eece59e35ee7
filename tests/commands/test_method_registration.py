"""A method with a new option needs only its module and its family's `__init__.py`."""

import runpy
from typing import Annotated

import numpy as np
import pandas as pd
import pytest
import typer
from scipy import stats

import gpumeth
from gpumeth import registry
from gpumeth.cli import main
from gpumeth.cli.builder import add_commands
from gpumeth.methods import association
from gpumeth.methods.normalization import DISTRIBUTION_STAGE, STEPS, StepSpec
from gpumeth.methods.normalization.config import NormalizationConfig, parse_normalization_config
from gpumeth.options import Option
from support import read_table

MODULE_SOURCE = """
from gpumeth.methods.association.parametric import WelchTest


class ClippedTest(WelchTest):
    def __init__(self, design, matrix, options):
        super().__init__(design, matrix, on_betas=True)
        self._margin = options["margin"]

    def process_tile(self, betas):
        return super().process_tile(betas.clip(self._margin, 1 - self._margin))
"""


class MethodOptions(association.MethodOptions, total=False):
    margin: Annotated[float, Option("Clip betas at this margin.", default=0.1, minimum=0)]


@pytest.fixture
def ewas(tmp_path, monkeypatch):
    """Register the method `clipped`, rebuild the CLI, and return the reloaded `ewas`."""
    (tmp_path / "clipped_test.py").write_text(MODULE_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    spec = association.AssociationSpec("clipped_test:ClippedTest", options=("margin",))
    methods = registry.MethodTable(MethodOptions, {**association.METHODS, "clipped": spec})
    monkeypatch.setattr(association, "MethodOptions", MethodOptions)
    monkeypatch.setattr(association, "METHODS", methods)
    monkeypatch.setattr("gpumeth.methods.association.dispatch.METHODS", methods)
    monkeypatch.setattr(registry, "_COMMANDS", {})
    function = runpy.run_path(gpumeth.commands.ewas.__file__)["ewas"]
    monkeypatch.setattr(main, "app", typer.Typer(rich_markup_mode=None))
    add_commands(main.app)
    return function


@pytest.fixture(scope="module", autouse=True)
def _import_dispatch():
    """Import `dispatch`, so that it binds the original `METHODS` before a test patches it."""
    import gpumeth.methods.association.dispatch  # noqa: F401


def test_new_method_runs_from_python_and_cli(ewas, cli, tmp_path):
    ids = pd.Index([f"s{index}" for index in range(12)], name="sample_id")
    probes = [f"cg{index:08}" for index in range(30)]
    betas = pd.DataFrame(np.random.default_rng(0).random((30, 12)), probes, ids)
    samples = pd.DataFrame({"case": np.arange(12) % 2}, ids)
    store, output_path = tmp_path / "study.zarr", tmp_path / "result.csv"
    betas.to_csv(tmp_path / "betas.csv", index_label="probe_id")
    gpumeth.import_arrays(tmp_path / "betas.csv", store=store, samples=samples)

    # With one command, Typer expects no subcommand name.
    result = cli(
        store, "--test", "case", "--method", "clipped", "--margin", 0.2, "--out", output_path
    )
    assert result.code == 0, result.err
    default_result = ewas(betas, samples=samples, test="case", method="clipped")
    for table, margin in ((read_table(output_path), 0.2), (default_result, 0.1)):
        clipped = betas.clip(margin, 1 - margin).to_numpy()
        expected = stats.ttest_ind(clipped[:, 1::2], clipped[:, ::2], axis=1, equal_var=False)
        np.testing.assert_allclose(table.loc[probes, "p"], expected.pvalue, rtol=1e-4)


def test_new_option_has_help_and_is_validated(ewas, cli):
    help_text = " ".join(cli("--help").out.split())
    assert "Clip betas at this margin. Only for clipped. [default: 0.1]" in help_text
    with pytest.raises(gpumeth.GpumethError, match="`margin` does not apply to t, only to clipped"):
        ewas("study.zarr", test="case", method="t", margin=0.3)
    with pytest.raises(gpumeth.GpumethError, match="`margin` cannot be -1"):
        ewas("study.zarr", test="case", method="clipped", margin=-1)


def add_offset(scans, layout):
    scans.unmeth[:] += scans.options["offset"]


def test_new_normalization_step_receives_and_records_its_option(study, monkeypatch):
    annotation = Annotated[int | None, Option("The offset.", effective_default=100)]
    parameter = registry.Parameter.from_annotation("offset", annotation, None)
    spec = StepSpec(f"{__name__}:add_offset", ("offset",), stage=DISTRIBUTION_STAGE)
    monkeypatch.setitem(STEPS, "shift", spec)
    monkeypatch.setitem(STEPS.defaults, "offset", 100)
    monkeypatch.setitem(STEPS.parameters, "offset", parameter)
    monkeypatch.setitem(registry.get_command("normalize").parameters, "offset", parameter)

    signals = gpumeth.open(study.normalized_store).drop_vars("beta").load()
    result = gpumeth.normalize(signals, method="shift", offset=500, mask=False, device="cpu")
    expected = signals["meth"] / (signals["meth"] + signals["unmeth"] + 500)
    np.testing.assert_allclose(result["beta"], expected, atol=1e-6)

    provenance = parse_normalization_config("shift", offset=500).resolve_config().to_json()
    inherited = parse_normalization_config(mask=False).resolve_config(
        NormalizationConfig.from_json(provenance)
    )
    assert inherited.to_json()["options"]["offset"] == 500
    noob_config = parse_normalization_config("noob").resolve_config(inherited)
    assert "offset" not in noob_config.to_json()["options"]
    with pytest.raises(gpumeth.GpumethError, match="--offset does not apply to noob"):
        parse_normalization_config("noob", offset=500).resolve_config()
