"""No output replaces an input or another output, or is written into a store."""

import os
import shlex
from pathlib import Path

import pytest

import gpumeth
from support import snapshot_files


@pytest.fixture
def working_directory(study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("f.csv").write_text(
        "sample_id,f\n" + "".join(f"{sample_id},{i % 5}\n" for i, sample_id in enumerate(study.ids))
    )
    Path("f.csv.json").write_text("{}")
    Path("ids.json.csv").write_text("cg90000005\n")
    Path("t.csv.json").write_text("cg90000005\n")
    Path("link.csv").symlink_to("f.csv")
    Path("store_link").symlink_to("clean.zarr")
    os.link("f.csv", "hard.csv")
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("ewas clean.zarr --test case --factors f.csv --out f.csv", "overwrite the input f.csv"),
        ("ewas clean.zarr --test case --factors link.csv --out f.csv", "overwrite the input"),
        ("ewas clean.zarr --test case --factors f.csv --out hard.csv", "overwrite the input"),
        ("ewas clean.zarr --test case --cells f.csv --genes idat/../f.csv --out o.csv", "--cells"),
        ("ewas clean.zarr --test case --probes t.csv.json --out t.csv", "sidecar of --out"),
        ("ewas clean.zarr --test case --out o.csv --genes ./o.csv", "both write"),
        ("ewas clean.zarr --test case --out o.csv --summary o.csv.json", "both write"),
        ("ewas clean.zarr --test case --out o.csv --plots clean.zarr", "within the store"),
        ("export clean.zarr --exclude-probes snp,f.csv --out f.csv", "overwrite the input"),
        ("export clean.zarr --out store_link/beta/x.csv", "within the store"),
        ("intersect f.csv ids.json.csv --out f.csv", "overwrite the input"),
        ("batches clean.zarr --out clean.zarr/b.csv", "within the store"),
        ("qc clean.zarr --out q.csv --probes-out q.csv", "both write"),
        ("correct clean.zarr --batch sex --keep none --save clean.zarr/zarr.json", "within the"),
        ("correct clean.zarr --keep none --factors f.csv --report f.csv", "overwrite the input"),
        ("reference fit clean.zarr --overwrite --out clean.zarr/zarr.json", "within the store"),
        ("verify clean.zarr --summary clean.zarr/zarr.json", "within the store"),
        ("import idat --store new.zarr --summary idat/samples.csv", "not a summary"),
        ("import idat --store new.zarr --summary new.zarr/s.json", "within the store"),
        ("import idat --store clean.zarr/beta/new.zarr", "within the store"),
        ("simulate arrays --idat idat --manifest idat/manifest.csv", "overwrite the input"),
    ],
)
def test_command_rejects_conflicting_path(command, expected_message, working_directory, cli):
    before = snapshot_files(working_directory)
    result = cli(*shlex.split(command))
    assert result.code == 2 and expected_message in result.err
    assert snapshot_files(working_directory) == before


@pytest.mark.parametrize(
    "steps",
    [
        '[import]\ninputs = ["idat"]\nsamples = "f.csv"\n[export]\nout = "link.csv"',
        '[qc]\nmask = "f.csv"\nprobes_out = "p.csv"\n[cells]\nout = "hard.csv"',
        '[correct]\nbatch = "sex"\nkeep = "none"\nsave = "p.toml"',
        '[correct]\nbatch = "sex"\nkeep = "none"\nsave = "c.csv.json"\n[cells]\nout = "c.csv"',
        '[qc]\nout = "clean.zarr/q.csv"',
        "[[report]]\n[[report]]",
    ],
)
def test_pipeline_rejects_conflicting_path(steps, working_directory, cli):
    Path("p.toml").write_text(f'store = "clean.zarr"\n{steps}\n')
    before = snapshot_files(working_directory)
    result = cli("run", "p.toml")
    assert result.code == 2 and "p.toml" in result.err
    assert any(text in result.err for text in ("overwrite the", "both write", "within the store"))
    assert snapshot_files(working_directory) == before


def test_api_checks_positional_and_iterator_paths(working_directory):
    with pytest.raises(gpumeth.GpumethError, match="overwrite the input"):
        gpumeth.export("clean.zarr", working_directory / "f.csv", samples="f.csv")
    with pytest.raises(gpumeth.GpumethError, match="overwrite the input"):
        gpumeth.intersect(working_directory.glob("*.csv"), out="f.csv")


def test_rerun_replaces_previous_table_and_summary(working_directory, cli):
    command = shlex.split("export clean.zarr --layer samples --out o.csv --summary s.json")
    assert cli(*command).code == 0 == cli(*command).code
