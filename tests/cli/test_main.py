"""End-to-end tests of the command line: help, the demo, terminal output and the wheel."""

import json
import os
import pty
import re
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest

import gpumeth
from gpumeth.store.backends import get_report_path
from support import ROOT, assert_same_values, read_layer, read_table, snapshot_files


def test_help_imports_no_numerical_libraries():
    command = [sys.executable, "-X", "importtime", "-m", "gpumeth", "--help"]
    result = subprocess.run(command, capture_output=True, text=True)
    packages = {line.split("|")[-1].strip().split(".")[0] for line in result.stderr.splitlines()}
    assert "normalize" in result.stdout and "typer" in packages
    assert not packages & {"numpy", "numba", "pandas", "pyarrow", "scipy"}
    assert not packages & {"dask", "zarr", "xarray", "cupy"}


@pytest.mark.parametrize("group", [(), ("jobs",), ("manifest",), ("reference",)], ids=str)
def test_command_list_has_no_truncated_summary(group, cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    command_list = cli(*group, "--help").out.partition("Commands:")[2]
    assert command_list and "..." not in command_list


@pytest.mark.slow
def test_demo_recovers_simulated_effects_and_writes_report(cli, enabled_reports, tmp_path):
    result = cli("demo", tmp_path / "demo")
    assert result.code == 0 and "Slide effect" in result.out
    report_path = get_report_path(tmp_path / "demo/study.zarr")
    assert str(report_path) in result.out
    report = report_path.read_text("utf-8")
    assert "gpumeth report</title>" in report and "GMQN (Xiong et al. 2022)" in report
    assert all(sample_id in report for sample_id in read_table(tmp_path / "demo/samples.csv").index)
    beta = read_table(tmp_path / "demo/betas.csv.gz")
    truth = pd.read_parquet(tmp_path / "demo/idat/truth.parquet").set_index("probe_id")
    is_case = read_table(tmp_path / "demo/samples.csv")["case"] == 1
    assert beta.mean(axis=1).corr(truth["true_beta"]) > 0.99
    effect = beta.loc[:, is_case].mean(axis=1) - beta.loc[:, ~is_case].mean(axis=1)
    simulated_effects = truth["case_effect"][truth["case_effect"] != 0]
    assert (np.sign(effect[simulated_effects.index]) == np.sign(simulated_effects)).mean() > 0.9
    assert cli("demo", tmp_path / "demo").code == 0


@pytest.mark.slow
def test_simulate_rejects_overwriting_existing_files(study, cli, tmp_path):
    before = snapshot_files(tmp_path)
    for command in (
        ("demo", tmp_path / "clean.zarr"),
        ("simulate", "arrays", "--idat", study.idats),
        ("simulate", "arrays", "--store", study.normalized_store),
    ):
        result = cli(*command)
        assert result.code == 2 and "already holds other" in result.err
    assert snapshot_files(tmp_path) == before


@pytest.mark.slow
def test_simulate_to_store_matches_idat_import(study, cli):
    for sample_count in (3, 14):
        options = ("--probes", 6000, "--samples", sample_count, "--store", study.store)
        assert cli("simulate", "arrays", *options).code == 0
    assert cli("normalize", study.store).code == 0
    assert_same_values(read_layer(study.store), read_layer(study.normalized_store))


def test_info_and_samples_print_store_contents(study, cli):
    assert "14: 14 ok" in cli("info", study.normalized_store).out
    description = json.loads(cli("info", study.normalized_store, "--json").out)
    assert description["layers"]["beta"]["samples"] == 14
    stdout = cli("samples", study.normalized_store, "--where", "slide == 900000000002").out
    assert study.ids[12] in stdout and study.ids[0] not in stdout


@pytest.mark.slow
def test_progress_uses_bar_on_tty_and_lines_otherwise(study, cli):
    assert "Checking files: 9 of 9" in cli("verify", study.normalized_store).err
    reader_fd, terminal_fd = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"}
    subprocess.run(
        [sys.executable, "-m", "gpumeth", "verify", study.normalized_store],
        stderr=terminal_fd,
        env=environment,
        check=True,
    )
    assert "━" in os.read(reader_fd, 2**16).decode()


@pytest.mark.slow
def test_python_documentation_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    page = (ROOT / "docs/guide/python.md").read_text()
    for example in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(example, namespace)
    assert namespace["cases"].shape == (20_000, 6) and namespace["first_three"].sizes["sample"] == 3


@pytest.mark.slow
def test_wheel_runs_outside_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    program = (
        "import gpumeth, gpumeth_kernels; gpumeth.simulate(samples=1, probes=2000, store='s');"
        "print(gpumeth.__file__, gpumeth_kernels.__file__)"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    stdout = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True
    )
    assert stdout.count(str(tmp_path / "site")) == 2
    assert gpumeth.info(tmp_path / "s")["samples"] == 1
