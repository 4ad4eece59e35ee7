"""`gpumeth jobs status`."""

import pytest

import gpumeth
from support import snapshot_files


@pytest.fixture
def pipeline_path(tmp_path):
    """A planned import of 42 samples, in five shards of 8 and one of 2."""
    gpumeth.simulate(samples=42, probes=1000, idat=tmp_path / "idat", device="cpu")
    (path := tmp_path / "p.toml").write_text(
        'store = "study.zarr"\n[import]\ninputs = ["idat"]\nmanifest = "idat/manifest.csv"\n'
        "shard-samples = 8\n"
    )
    gpumeth.plan_parts(path)
    return path


def test_status_names_parts_to_rerun(pipeline_path, tmp_path, cli):
    assert "--array=1-6\n" in cli("jobs", "status", pipeline_path, "--of", 9).out
    for number in (2, 6):
        gpumeth.run_part(pipeline_path, number, of=6)
    initial_files = snapshot_files(tmp_path / "study.zarr")
    assert cli("jobs", "status", pipeline_path).out.splitlines() == [
        "Complete parts, of 6: 2,6",
        "Samples remaining: 32 of 42",
        "Parts to rerun: --array=1,3-5",
    ]
    assert gpumeth.get_part_status(pipeline_path, of=2).to_dict("index") == {
        1: {"status": "incomplete", "samples": 24, "remaining": 24},
        2: {"status": "incomplete", "samples": 18, "remaining": 8},
    }
    assert snapshot_files(tmp_path / "study.zarr") == initial_files
    gpumeth.run_part(pipeline_path, 1, of=1)
    assert "of 1: 1\nRun `gpumeth jobs finalise`" in cli("jobs", "status", pipeline_path).out
    gpumeth.finalise_parts(pipeline_path)
    assert "No sample is planned" in cli("jobs", "status", pipeline_path).out


def test_status_rejects_unknown_part_count_and_stale_plan(pipeline_path, tmp_path, cli):
    for arguments in ((), ("--of", 0)):
        result = cli("jobs", "status", pipeline_path, *arguments)
        assert result.code == 2 and "--of" in result.err
    store = tmp_path / "study.zarr"
    gpumeth.samples(store, remove=gpumeth.samples(store).index[2])
    with pytest.raises(gpumeth.GpumethError, match="changed since it was planned"):
        gpumeth.get_part_status(pipeline_path, of=2)
