"""The order, the ceilings, the store timings and the timeout of `make gpu-check`."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from bench import gpu_check
from bench.store_cases import STORE_CASES
from gpumeth.engine.devices import Gpu


@pytest.mark.slow
def test_ceilings_and_store_cases_run_first(fake_cupy, tmp_path, monkeypatch, capsys):
    suite = SimpleNamespace(
        build_array_cases=lambda: {"qc": None}, build_cohort_cases=lambda: {"clocks": None}
    )
    monkeypatch.setattr(gpu_check, "SmokeTestSuite", lambda *_: suite)
    monkeypatch.setattr(gpu_check, "_QUICK_CEILING_BYTES", 4096)
    monkeypatch.setattr(gpu_check, "_WARMUP_SHAPE", (1000, 24))
    shapes = "--store-arrays 1000 3 --store-cohort 1100 24"
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--quick", *shapes.split()])
    checks = gpu_check.build_checks(Gpu(fake_cupy), tmp_path, gpu_check.parse_options())
    assert list(checks)[4:] == [*STORE_CASES, "qc", "clocks"]
    runner = gpu_check.CheckRunner()
    runner.run_checks(dict(list(checks.items())[:-2]))
    output = capsys.readouterr().out
    assert runner.print_summary() == 0, output
    assert (output.count("GB/s"), output.count("| agree"), output.count("1,100 x 24")) == (4, 5, 4)
    assert fake_cupy.uploads[0][:2] == (4096, True)


@pytest.mark.parametrize(
    ("has_cuml", "expected_indices"), [(False, [0, 2, 1, 4, 5, 3]), (True, [0, 2, 4, 3, 1, 5])]
)
def test_each_command_precedes_method_variants(has_cuml, expected_indices, monkeypatch):
    monkeypatch.setattr(gpu_check, "find_spec", lambda _: has_cuml)
    names = ["ewas t", "ewas, HC3", "embed pca", "embed umap", "embed tsne", "ewas ks"]
    assert gpu_check.sort_method_names(names) == [names[index] for index in expected_indices]


@pytest.mark.parametrize(("arguments", "expected"), [([], 480), (["--quick"], 120)])
def test_default_timeout_depends_on_form(arguments, expected, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpu_check", *arguments])
    assert gpu_check.parse_options().timeout == expected


@pytest.mark.parametrize(
    ("first_check", "expected_status"), [(lambda: True, 0), (lambda: 1 / 0, 1)]
)
def test_timeout_lists_skipped_checks_and_deletes_stores(
    first_check, expected_status, tmp_path, monkeypatch, capsys
):
    exit_statuses, runner = [], gpu_check.CheckRunner()
    monkeypatch.setattr(
        gpu_check.os, "execv", lambda _, argv: exit_statuses.append(subprocess.call(argv))
    )
    (directory := tmp_path / "stores").mkdir()

    def trigger_timeout():
        gpu_check._exit_on_timeout(runner, str(directory))

    runner.run_checks({"first": first_check, "slow": trigger_timeout, "last": lambda: True})
    output = capsys.readouterr().out
    assert exit_statuses == [expected_status] and not directory.exists()
    assert "Skipped: slow; last." in output
    assert ("| first |  | | | | FAILED (ZeroDivisionError" in output) == bool(expected_status)
