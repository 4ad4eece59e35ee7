"""The store: compatibility with xarray, appending, provenance, corruption and export."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numcodecs import VLenUTF8
from pyarrow import parquet

import gpumeth
from gpumeth.store import shards, vectors
from gpumeth.store.metadata import Layer, mask_to_ranges
from gpumeth.store.reader import Store
from gpumeth.store.writer import open_writer
from support import ROOT, assert_same_values, read_layer, read_table, snapshot_files


@pytest.fixture
def narrow_shards(monkeypatch):
    """A shard width of 4, so that 14 arrays take four shards."""
    monkeypatch.setattr(shards, "_MIN_SHARD_WIDTH", 4)
    monkeypatch.setattr(shards, "_MAX_SHARD_WIDTH", 4)
    monkeypatch.setattr(shards, "_VALUES_PER_CHUNK", 4096)


@pytest.mark.slow
def test_store_opens_in_xarray_without_gpumeth(study, tmp_path):
    program = (
        "import sys, warnings, xarray; warnings.simplefilter('error');"
        "d = xarray.open_zarr(sys.argv[1]);"
        "assert d.beta.dims == ('probe', 'sample') and {'age', 'probe_design'} <= set(d.coords);"
        "d.beta.to_pandas().to_parquet(sys.argv[2]); assert 'gpumeth' not in sys.modules"
    )
    subprocess.run(
        [sys.executable, "-c", program, study.normalized_store, tmp_path / "b.parquet"], check=True
    )
    assert_same_values(pd.read_parquet(tmp_path / "b.parquet"), read_layer(study.normalized_store))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Object at .* is not recognized")
def test_open_matches_xarray_after_each_write(study, narrow_shards):
    steps = [
        lambda: gpumeth.run(
            [study.get_idat_path(n) for n in range(5)], store=study.store, manifest=study.manifest
        ),
        lambda: gpumeth.import_arrays(study.idats, store=study.store, samples=study.sheet),
        *(
            lambda method=method: gpumeth.normalize(study.store, method=method, overwrite=True)
            for method in ("gmqn", "bmiq", "gmqn+bmiq", "gmqn")
        ),
    ]
    for step in steps:
        step()
        dataset = gpumeth.open(study.store)
        for consolidated in (True, False):
            xr.testing.assert_equal(xr.open_zarr(study.store, consolidated=consolidated), dataset)


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_open_supports_each_store_format(version, tmp_path):
    """Each archive was written by the first release of its format, and is never regenerated."""
    shutil.unpack_archive(ROOT / f"tests/stores/format{version}.tar.gz", tmp_path, filter="data")
    store = tmp_path / f"format{version}.zarr"
    assert gpumeth.verify(store).empty
    xr.testing.assert_equal(gpumeth.open(store), xr.open_zarr(store))
    expected_ages = json.loads((tmp_path / "ages.json").read_text())
    assert gpumeth.samples(store)["age"].tolist() == expected_ages
    assert_same_values(read_layer(store), read_table(tmp_path / "beta.csv"))
    assert set(gpumeth.normalize(store)["status"]) == {"present"}
    gpumeth.normalize(store, method="raw", out="again")
    assert gpumeth.info(store)["format"] == 2 and gpumeth.verify(store).empty
    assert_same_values(read_layer(store), read_table(tmp_path / "beta.csv"))


@pytest.mark.slow
def test_append_preserves_values_and_full_shards(study, narrow_shards):
    gpumeth.run(
        [study.get_idat_path(n) for n in range(9)], store=study.store, manifest=study.manifest
    )
    full_shard_inodes = {path: path.stat().st_ino for path in study.store.glob("*/c/0/[01]")}
    result = gpumeth.run(study.idats, store=study.store)
    assert result["status"].value_counts().to_dict() == {"present": 9, "ok": 5}
    assert len(full_shard_inodes) == 18
    assert full_shard_inodes == {path: path.stat().st_ino for path in full_shard_inodes}
    for name in gpumeth.open(study.normalized_store):
        assert_same_values(read_layer(study.store, name), read_layer(study.normalized_store, name))


def test_rerun_without_new_inputs_writes_nothing(study):
    options = {"store": study.store, "manifest": study.manifest, "samples": study.sheet}
    gpumeth.run(study.idats, **options)
    before = snapshot_files(study.store)
    gpumeth.run(study.idats, **options)
    gpumeth.normalize(study.store)
    assert snapshot_files(study.store) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"workers": 7}, {"memory": "1MB"}, {"scheduler": "synchronous"}], ids=str
)
def test_normalize_is_invariant_to_resources_and_order(options, study, narrow_shards):
    for indices in (range(13, 6, -1), range(7)):
        paths = list(map(study.get_idat_path, indices))
        gpumeth.import_arrays(paths, store=study.store, manifest=study.manifest, **options)
        gpumeth.normalize(study.store, **options)
    assert_same_values(read_layer(study.store), read_layer(study.normalized_store))


def test_append_inherits_layer_options(study):
    gpumeth.run(study.get_idat_path(0), store=study.store, manifest=study.manifest, map="published")
    gpumeth.run(study.idats, store=study.store)
    gpumeth.normalize(study.normalized_store, map="published", overwrite=True)
    assert_same_values(read_layer(study.store), read_layer(study.normalized_store))
    provenance = gpumeth.info(study.store)["layers"]["beta"]
    assert (provenance["method"], provenance["options"]["map"]) == ("gmqn+bmiq", "published")
    assert provenance["inputs"]["layers"] == ["meth", "unmeth", "flags"]
    assert provenance["version"] == gpumeth.__version__


def test_reader_keeps_snapshot_during_writes(study):
    before = read_layer(study.normalized_store)
    readers = gpumeth.open(study.normalized_store), xr.open_zarr(study.normalized_store)
    gpumeth.run(study.get_idat_path(0), store=study.normalized_store, prefix="new_")
    gpumeth.normalize(study.normalized_store, map="published", overwrite=True)
    for reader in readers:
        pd.testing.assert_frame_equal(
            reader["beta"].to_pandas(), before, check_index_type=False, check_column_type=False
        )


def test_export_rejects_incomplete_layer(study, cli, tmp_path):
    gpumeth.import_arrays(study.get_idat_path(0), store=study.normalized_store, prefix="new_")
    command = ("export", study.normalized_store, "--out", tmp_path / "b.csv")
    for result in (cli(*command), cli("verify", study.normalized_store)):
        assert result.code == 2
        assert f"gpumeth normalize {study.normalized_store} --out beta" in result.err
    assert cli(*command, "--where", "beta_status == 'ok'").code == 0


def test_export_rejects_stale_layer_after_sheet_update(study, tmp_path):
    with open_writer(study.normalized_store) as writer:
        beta = writer.metadata.layers["beta"]
        inputs = {"inputs": {"layers": ["meth"], "columns": ["age"]}}
        writer.set_layer("beta", replace(beta, provenance=beta.provenance | inputs))
        writer.commit()
    gpumeth.samples(study.normalized_store, update=pd.DataFrame({"case": [5]}, study.ids[:1]))
    gpumeth.export(study.normalized_store, tmp_path / "b.csv")
    gpumeth.samples(study.normalized_store, update=pd.DataFrame({"age": [5]}, study.ids[:1]))
    with pytest.raises(gpumeth.GpumethError, match=r"stale.*gpumeth normalize"):
        gpumeth.export(study.normalized_store, tmp_path / "b.csv")


def flip_byte(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("relative_path", ["beta/c/0/0", "probe/c/0"])
@pytest.mark.parametrize(
    "corrupt_file",
    [
        lambda p: p.unlink(),
        lambda p: flip_byte(p, 999),
        lambda p: p.write_bytes(p.read_bytes()[:5000]),
    ],
)
def test_read_rejects_missing_or_corrupt_file(corrupt_file, relative_path, study, cli, tmp_path):
    corrupt_file(study.normalized_store / relative_path)
    for result in (
        cli("verify", study.normalized_store),
        cli("export", study.normalized_store, "--out", tmp_path / "b.csv"),
    ):
        assert result.code == 2 and relative_path in result.err
    assert not list(tmp_path.glob("*b.csv")) and not list(tmp_path.glob("*partial"))
    with pytest.raises(gpumeth.GpumethError, match=relative_path):
        read_layer(study.normalized_store)


def test_commands_preserve_unmanaged_files(study, cli):
    before = snapshot_files(study.idats)
    for command in (
        ("run", study.idats, "--store", study.idats),
        ("normalize", study.idats),
        ("info", study.idats),
    ):
        result = cli(*command, *(study.run_arguments[-2:] if command[0] == "run" else ()))
        assert result.code == 2 and "not a gpumeth store" in result.err
    assert snapshot_files(study.idats) == before
    for name in ("notes/2024", "notes/c", "results/1/table.csv"):
        (study.normalized_store / name).parent.mkdir(parents=True, exist_ok=True)
        (study.normalized_store / name).write_text("mine")
    gpumeth.samples(study.normalized_store, remove=study.ids[0])
    assert list(snapshot_files(study.normalized_store).values()).count(b"mine") == 3


def test_info_rejects_newer_store_format(study, cli):
    metadata_path = study.normalized_store / "zarr.json"
    metadata_path.write_text(metadata_path.read_text().replace('"format": 2', '"format": 3'))
    assert "Upgrade gpumeth" in cli("info", study.normalized_store).err


@given(st.lists(st.booleans(), max_size=40))
def test_layer_coverage_round_trips(mask):
    layer_metadata = Layer(
        key="k",
        axis="probe",
        length=1,
        dtype="uint8",
        shard_width=8,
        chunk_height=1,
        covered_ranges=mask_to_ranges(np.array(mask, bool)),
    )
    assert layer_metadata.get_coverage(len(mask)).tolist() == mask


def test_store_read_supports_arbitrary_indices(study, narrow_shards):
    gpumeth.run(study.idats, store=study.store, manifest=study.manifest)
    full_matrix = xr.open_zarr(study.store)["meth"].to_numpy()
    store, rng = Store(study.store), np.random.default_rng(0)
    for _ in range(30):
        start = rng.integers(5000)
        rows = rng.integers(0, 6000, rng.integers(50)).tolist() if rng.choice([0, 1]) else []
        rows = rows or list(range(start, start + 999))
        columns = rng.integers(0, 14, rng.integers(1, 6))
        np.testing.assert_array_equal(
            store.read_layer("meth", columns, np.array(rows)), full_matrix[rows][:, columns].T
        )


@pytest.mark.parametrize("suffix", ["csv", "tsv", "csv.gz", "tsv.gz", "parquet"])
def test_export_is_exact_in_every_format(suffix, study, tmp_path):
    out = tmp_path / f"b.{suffix}"
    gpumeth.export(study.normalized_store, out, memory="1MB")
    table = (
        pd.read_parquet(out)
        if suffix == "parquet"
        else pd.read_csv(out, sep="\t" if "tsv" in suffix else ",")
    )
    expected = read_layer(study.normalized_store)
    assert list(table) == ["probe_id", *study.ids]
    assert list(table["probe_id"]) == list(expected.index)
    assert_same_values(table.set_index("probe_id"), expected)


def test_export_row_group_count_ignores_thread_count(study, tmp_path):
    gpumeth.export(study.normalized_store, out := tmp_path / "b.parquet", memory="2MB", workers=16)
    assert parquet.read_metadata(out).num_row_groups == 1


@pytest.mark.parametrize(
    "probe_list_text",
    [
        "cg90000007\ncg90000002\ncg1\n",
        "probe_id,p\r\ncg90000002,0.1\r\ncg90000007,1\r\n",
        '"","x"\n"1","cg90000002"\n"2","cg90000007"\n',
        "cg90000002,cg90000007",
    ],
)
def test_export_selects_probes_and_samples(probe_list_text, study, cli, tmp_path):
    (tmp_path / "probes.txt").write_text(probe_list_text, newline="")
    command = ("export", study.normalized_store, "--layer", "meth", "--out", tmp_path / "m.csv")
    where = "case == 1 and slide == 900000000001"
    assert cli(*command, "--probes", tmp_path / "probes.txt", "--where", where).code == 0
    expected = read_layer(study.normalized_store, "meth").iloc[[2, 7]].filter(regex="01_R0[246]")
    assert read_table(tmp_path / "m.csv").shape == expected.shape
    assert_same_values(read_table(tmp_path / "m.csv"), expected)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (("--out", "b.xlsx"), "must end in"),
        (("--out", "b.csv", "--layer", "betas"), "It has: meth"),
        (("--out", "b.csv", "--where", "age > 500"), "No sample"),
        (("--out", "b.csv", "--probes", "absent.txt"), "Cannot read absent.txt"),
        (("--out", "b.csv", "--memory", "4"), "with its unit"),
    ],
)
def test_export_rejects_invalid_options(
    options, expected_message, study, cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    result = cli("export", study.normalized_store, *options)
    assert result.code == 2 and expected_message in result.err
    assert not list(tmp_path.glob("b.*"))


@pytest.mark.slow
@given(st.lists(st.one_of(st.none(), st.text(st.characters(codec="utf-8")))), st.integers(0, 3))
def test_text_encoding_matches_numcodecs(texts, offset):
    column = pd.concat([pd.Series(texts, dtype="str")] * 2).iloc[offset:]
    expected = VLenUTF8().encode(column.to_numpy(object, na_value=""))
    assert vectors.encode_vector(column)[1][:-4] == bytes(expected)
