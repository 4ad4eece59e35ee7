"""The limits that batch schedulers set, and the directives of the jobs that gpumeth submits."""

import resource
import sys
import tomllib

import dask
import pytest

import gpumeth
from gpumeth.diagnostics import environment
from gpumeth.engine import clusters, resources
from support import ROOT

MEBIBYTE = 2**20


@pytest.mark.parametrize(
    ("soft_mebibytes", "expected_mebibytes"),
    [
        ({resource.RLIMIT_RSS: 600}, 600),  # PBS's mem, LSF's -M, SGE's h_rss
        ({resource.RLIMIT_AS: 700}, 700),  # PBS's vmem, SGE's h_vmem
        ({resource.RLIMIT_DATA: 500, resource.RLIMIT_AS: 700}, 500),  # SGE's h_data
        ({resource.RLIMIT_RSS: 8}, 900),
        ({resource.RLIMIT_RSS: 2000}, 900),
        ({}, 900),
    ],
)
def test_memory_limit_respects_rlimits(soft_mebibytes, expected_mebibytes, monkeypatch):
    soft_limits = {kind: size * MEBIBYTE for kind, size in soft_mebibytes.items()}
    unlimited = resource.RLIM_INFINITY
    monkeypatch.setattr(
        resource, "getrlimit", lambda kind: (soft_limits.get(kind, unlimited), unlimited)
    )
    monkeypatch.setattr(resources, "_iter_cgroup_memory_limits", lambda: [900 * MEBIBYTE])
    assert resources.get_memory_limit() == expected_mebibytes * MEBIBYTE


@pytest.mark.parametrize("variable", ["NCPUS", "PBS_NUM_PPN", "NSLOTS", "LSB_DJOB_NUMPROC"])
def test_core_limit_respects_scheduler_variable(variable, monkeypatch):
    monkeypatch.setattr("dask.system.cpu_count", lambda: 64)
    for name in resources._CORE_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, "6")
    assert resources.get_core_limit() == 6


@pytest.mark.parametrize(
    ("scheduler", "site_directives", "expected"),
    [
        ("slurm:directive=--gpus=1", ["--qos=lab"], ["--qos=lab", "--gpus=1"]),
        ("slurm", ["--qos=lab"], ["--qos=lab"]),
        ("pbs:directive=-m n,directive=-r y", ["-V"], ["-V", "-m n", "-r y"]),
        ("lsf:directive=-x", ["-G lab"], ["-G lab", "-x"]),
        ("sge", ["-V"], ["-V", "-pe smp 4", "-l mem_free=4096M"]),
        ("sge", ["-pe threads 4"], ["-pe threads 4", "-l mem_free=4096M"]),
        ("sge:directive=-pe omp 4", ["-V"], ["-V", "-pe omp 4"]),
    ],
)
def test_directives_extend_site_configuration(scheduler, site_directives, expected):
    pytest.importorskip("dask_jobqueue")
    key = f"jobqueue.{scheduler.partition(':')[0]}.job-extra-directives"
    with dask.config.set({key: list(site_directives)}):
        cluster = clusters.create_cluster(scheduler, None, None, 2**30)
        assert cluster._options["job_extra_directives"] == expected
        assert dask.config.get(key) == site_directives


def test_missing_dask_cuda_names_its_extra(monkeypatch):
    for name in ("dask_cuda", "distributed"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(gpumeth.GpumethError, match="gpumeth's multi-gpu extra"):
        clusters.create_cluster("gpus", None, None, 2**30)
    monkeypatch.setattr(environment, "_get_package_versions", dict)
    assert "gpumeth[multi-gpu]" in gpumeth.doctor().loc["dask-cuda", "advice"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "dask-cuda>=26.10" in str(project["optional-dependencies"]["multi-gpu"])
