"""`samples --remove`: parsing of id lists, and complete erasure of the samples."""

import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import gpumeth
from gpumeth.io.tables.id_lists import read_probe_list, read_sample_list
from gpumeth.store.phenotype_edits import set_phenotypes
from gpumeth.store.phenotypes import read_phenotype_table
from gpumeth.store.reader import Store
from gpumeth.store.writer import open_writer
from support import (
    SHARED_DIRECTORY,
    assert_same_values,
    read_layer,
    read_table,
    require_dependency,
    snapshot_files,
)

IDS = [f"P{index:03}" for index in range(1, 13)]
NUMERIC_IDS = list(map(str, range(31)))


def write_betas(path, ids, probe_count=60, seed=0):
    values = np.random.default_rng(seed).uniform(0.05, 0.95, (probe_count, len(ids))).round(5)
    probes = pd.Index([f"cg{index:08}" for index in range(probe_count)], name="probe_id")
    pd.DataFrame(values, probes, ids).to_csv(path)
    return path


def create_store(path, ids=IDS, *, probe_count=60, seed=0, columns=None, **options):
    table = write_betas(path.with_suffix(".csv"), ids, probe_count, seed)
    sheet = pd.DataFrame(columns, pd.Index(ids, name="sample_id")) if columns else None
    gpumeth.import_arrays(table, store=path, samples=sheet, shard_samples=8, **options)
    return path


def list_ids(store):
    return list(gpumeth.samples(store).index)


def find_files_containing(store, content):
    content = content.encode() if isinstance(content, str) else content
    return [
        path
        for path, data in snapshot_files(store).items()
        if content in data or content in bytes(path.relative_to(store))
    ]


def get_value_bytes(store, sample_id):
    return read_layer(store, "beta_raw")[sample_id].to_numpy()[:8].tobytes()


@pytest.fixture(scope="module")
def numeric_store(tmp_path_factory):
    return Store(create_store(tmp_path_factory.mktemp("ids") / "s", [*NUMERIC_IDS, "007", "P1"]))


def test_remove_ignores_row_numbers_from_r(cli, tmp_path):
    cases_directory = SHARED_DIRECTORY / "cases/defaults"
    require_dependency(cases_directory.is_dir(), "../shared/cases")
    gpumeth.import_arrays(cases_directory / "numeric_ids.csv", store=(store := tmp_path / "s"))
    ids, id_list_path = list_ids(store), cases_directory / "withdrawn_from_r.csv"
    gpumeth.export(store, tmp_path / "b.csv", samples=id_list_path)
    assert list(read_table(tmp_path / "b.csv")) == ["17", "23"]
    table = gpumeth.samples(store, exclude=id_list_path)
    assert list(table.query("excluded").index) == ["17", "23"]
    assert not gpumeth.samples(store, include=id_list_path)["excluded"].any()
    result = cli("samples", store, "--remove", id_list_path)
    assert result.code == 0 and result.out.splitlines()[1:3] == ["17", "23"]
    assert set(ids) - set(list_ids(store)) == {"17", "23"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("17\n23\n", ["17", "23"]),
        ('"x"\n17\n23\n', ["17", "23"]),
        ('"";"x"\n"1";17\n"2";23\n', ["17", "23"]),
        ('"","x"\n"1",17\n', ["17"]),
        ('"x"\n"1" 17\n"2" 23\n', ["17", "23"]),
        ("x\n1\t17\n2\t23\n", ["17", "23"]),
        ('"","X","x"\n"1",1,17\n"2",2,23\n', ["17", "23"]),
        (",0\n4,17\n9,23\n", ["17", "23"]),
        (",Unnamed: 0,sample_id\n0,5,17\n1,6,23\n", ["17", "23"]),
        ('"","ID"\n"5",17\n"9",23\n', ["17", "23"]),
        ("Withdrawn in May\nsample_id\n007\n", ["007"]),
        ('"","withdrawn"\n"1","P1"\n', ["P1"]),
        ("1,P1\n2,007\n", ["P1", "007"]),
        ("P1,007\n", ["P1", "007"]),
    ],
)
def test_read_sample_list_extracts_id_column(text, expected, numeric_store, tmp_path):
    (tmp_path / "ids.csv").write_text(text)
    actual = read_sample_list(tmp_path / "ids.csv", numeric_store)
    assert actual.ids == expected and not actual.other_columns


@pytest.mark.parametrize(
    "text",
    [
        '"1",17\n"2",23\n',
        '"1",17\n',
        "17,23\n",
        "1,yes\n2,no\n",
        "0\n17\n23\n",
        '"","age"\n"17",23\n',
        '"","x"\n"17",23\n"18",24\n',
        "sample,id\n17,4\n23,2\n",
        "ID,name\n1,P1\n2,007\n",
        "P1,007\n007,P1\n",
    ],
)
def test_read_sample_list_rejects_ambiguous_files(text, numeric_store, tmp_path):
    (tmp_path / "ids.csv").write_text(text)
    with pytest.raises(gpumeth.GpumethError, match="ambiguous"):
        read_sample_list(tmp_path / "ids.csv", numeric_store)


def test_read_sample_list_rejects_ambiguous_arguments(numeric_store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "P1").write_text("17\n")
    flags = pd.Series([0, 1, 0], ["17", "18", "19"])
    for argument in ("P1", flags, flags.to_dict(), flags.to_frame().T):
        with pytest.raises(gpumeth.GpumethError, match="ambiguous"):
            read_sample_list(argument, numeric_store)
    assert read_sample_list(17, numeric_store).ids == ["17"]


@pytest.mark.parametrize(
    "text",
    ['"","x"\n"1","a"\n"2","b"\n', ",0\n0,a\n1,b\n", "1,a\n2,b\n", '"x"\n"1" "a"\n"2" "b"\n'],
)
def test_read_probe_list_ignores_row_numbers(text, tmp_path):
    (tmp_path / "ids.csv").write_text(text)
    assert read_probe_list(tmp_path / "ids.csv") == ["a", "b"]


def test_remove_requires_yes_for_extra_columns_or_many_ids(cli, tmp_path):
    store, table = create_store(tmp_path / "s"), tmp_path / "consent.csv"
    table.write_text("sample_id,withdrawn\nP001,yes\nP002,no\n")
    before = snapshot_files(store)
    for argument, expected_message in ((table, "withdrawn"), (",".join(IDS[:4]), "4 of the 12")):
        result = cli("samples", store, "--remove", argument)
        assert result.code == 2 and expected_message in result.err and "P001, P002" in result.err
        preview = cli("samples", store, "--remove", argument, "--dry-run")
        assert preview.out.splitlines()[1:3] == IDS[:2] and "needs --yes" in preview.err
    assert list(gpumeth.samples(store, remove=table, dry_run=True, yes=True).index) == IDS[:2]
    assert cli("samples", store, "--exclude", "P001", "--dry-run").code == 2
    assert snapshot_files(store) == before
    assert cli("samples", store, "--remove", table, "--yes").code == 0
    assert gpumeth.samples(store, remove=IDS[:6], yes=True).attrs["removed"] == IDS[2:6]
    assert list_ids(store) == IDS[6:]


@pytest.mark.slow
def test_remove_erases_id_and_keeps_layers_valid(cli, tmp_path):
    ids = ["P001", "P0010", "P001_b", "new_P001", *IDS[4:]]
    columns = {
        "batch": ["a", "b"] * 6,
        "donor": ["P001"] * 4 + ["other"] * 8,
        "note": ["", "swapped with P001?", "see P0010, P001_b", *[""] * 9],
        "distance_P001": range(12),
    }
    store = create_store(tmp_path / "with_P001_.zarr", ids, columns=columns)
    with open_writer(store) as writer:
        set_phenotypes(writer, {"P005": {"relative": "son of P001"}, "P001": {"age": "3"}})
        writer.commit()
    where = "sample_id != 'P001'"
    gpumeth.correct(store, batch="batch", keep="donor", where=where, out="no_P001")
    gpumeth.correct(store, method="quantile", layer="no_P001", where=where)
    expected = read_layer(store, "beta_quantile").drop(columns="P001")
    report = gpumeth.report(store)
    shutil.copy(report, store / "inside.html")
    for _ in range(2):  # the second time, after the same sheet and table have been imported again
        gpumeth.samples(store, remove="P001")
        for path, content in snapshot_files(store).items():
            content += bytes(path.relative_to(store))
            for longer_id in ids[1:4]:
                content = content.replace(longer_id.encode(), b"")
            assert b"P001" not in content, path
        assert gpumeth.verify(store).empty and not report.exists()
        create_store(store, ids, columns=columns)
        assert not gpumeth.samples(store).isin(["P001"]).any(axis=None)
    table = gpumeth.samples(store)
    assert list(table.index) == ids[1:] and table["note"]["P001_b"] == "see P0010, P001_b"
    assert table["donor"].value_counts().tolist() == [8, 3]
    assert list(read_phenotype_table(Store(store)).index) == ["P005"]
    assert_same_values(xr.open_zarr(store)["beta_quantile"].to_pandas(), expected)
    assert cli(*shlex.split(Store(store).format_rebuild_command("beta_quantile"))[1:]).code == 0
    assert_same_values(read_layer(store, "beta_quantile"), expected)
    with pytest.raises(gpumeth.GpumethError, match="contains the id"):
        gpumeth.correct(store, method="quantile", out="no_P001")


def test_remove_keeps_values_equal_to_short_id(tmp_path):
    ids = [*NUMERIC_IDS[10:20], "F", "tumour"]
    columns = {
        "age": [17] * 12,
        "sex": ["F", "M"] * 6,
        "tissue": ["tumour", "blood"] * 6,
        "twin": ["17", *[""] * 6, "10", *[""] * 4],
    }
    store = create_store(tmp_path / "s", ids, columns=columns)
    where = "sample_id not in [17, 'F'] and age == 17 and tissue == 'blood'"
    gpumeth.correct(store, method="quantile", where=where)
    removed_ids = ["17", "F", "tumour"]
    expected = gpumeth.samples(store).drop(index=removed_ids)
    actual = gpumeth.samples(store, remove=removed_ids)
    pd.testing.assert_frame_equal(actual.drop(columns="twin"), expected.drop(columns="twin"))
    assert actual["twin"].isna().all()
    expected_where = (
        "sample_id not in ['removed-7', 'removed-10'] and age == 17 and tissue == 'blood'"
    )
    assert expected_where in shlex.split(Store(store).format_rebuild_command("beta_quantile"))


@pytest.mark.parametrize("name", ["betas.csv.gz", "betas.parquet"])
def test_remove_rejects_store_containing_export(name, cli, tmp_path):
    store = create_store(tmp_path / "s")
    (store / "results").mkdir()
    gpumeth.export(store, tmp_path / name)
    shutil.copy(tmp_path / name, store / "results")
    result = cli("samples", store, "--remove", "P001")
    assert result.code == 2 and name in result.err and list_ids(store) == IDS
    gpumeth.export(store, tmp_path / name, samples=IDS[1:])
    shutil.copy(tmp_path / name, store / "results")
    assert cli("samples", store, "--remove", "P001").code == 0
    assert (store / "results" / name).exists()


def test_remove_reports_remaining_duplicates(cli, tmp_path):
    store = create_store(tmp_path / "s", IDS[:4])
    for prefix in ("b_", "c_"):
        gpumeth.import_arrays(store.with_suffix(".csv"), store=store, prefix=prefix)
    assert "b_P001, c_P001" in cli("samples", store, "--remove", "P001").err
    originals = gpumeth.samples(store)["import_duplicate_of"].fillna("")
    assert originals[["b_P001", "c_P001"]].tolist() == ["", "b_P001"]


@pytest.fixture
def sources(tmp_path):
    columns = {"note": ["twin of P002", "friend of P003", "", ""]}
    second_store = create_store(tmp_path / "b", IDS[8:], seed=1, columns=columns)
    return [create_store(tmp_path / "a", IDS[:8]), second_store]


def test_merge_inherits_removals(sources, tmp_path):
    gpumeth.samples(sources[0], remove="P002")
    gpumeth.merge(sources, store=(merged_store := tmp_path / "t"))
    gpumeth.import_arrays(sources[0].with_suffix(".csv"), store=merged_store)
    assert list_ids(merged_store) == [IDS[0], *IDS[2:]]
    assert not find_files_containing(merged_store, "P002")


@pytest.mark.slow
def test_merge_rerun_applies_removals_in_both_directions(sources, cli, tmp_path):
    gpumeth.merge(sources, store=(merged_store := tmp_path / "t"))
    values = get_value_bytes(merged_store, "P002")
    gpumeth.samples(sources[0], remove="P002")
    gpumeth.samples(merged_store, remove="P003")
    result = cli("merge", *sources, "--store", merged_store)
    assert result.code == 0 and "Erased P002" in result.err and "still holds: P003" in result.err
    assert list_ids(merged_store) == [IDS[0], *IDS[3:]] and gpumeth.verify(merged_store).empty
    assert not any(
        find_files_containing(merged_store, content) for content in ("P002", "P003", values)
    )


def test_merge_rerun_erases_references_to_unmerged_sample(sources, tmp_path):
    other_store = create_store(tmp_path / "c", ["Q001"], seed=2)
    gpumeth.merge([sources[1], other_store], store=(merged_store := tmp_path / "t"))
    gpumeth.samples(sources[0], remove="P002")
    gpumeth.merge(sources, store=merged_store)
    assert not find_files_containing(merged_store, "P002")


def test_merge_keeps_different_sample_with_removed_id(sources, tmp_path):
    same_id_store = create_store(tmp_path / "c", ["P002"], seed=2)
    gpumeth.merge([sources[1], same_id_store], store=(merged_store := tmp_path / "t"))
    gpumeth.samples(sources[0], remove="P002")
    with pytest.raises(gpumeth.GpumethError, match="different values"):
        gpumeth.merge(sources, store=merged_store)
    assert "P002" in list_ids(merged_store)


@pytest.mark.slow
@pytest.mark.parametrize("compress", [False, True])
def test_remove_keeps_readable_values_of_truncated_shard(compress, cli, tmp_path):
    store = create_store(tmp_path / "s", probe_count=9000, compress=compress)
    expected, path = read_layer(store, "beta_raw"), store / "beta_raw/c/0/1"
    shutil.copy(path, backup := tmp_path / "backup")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    result = cli("samples", store, "--remove", "P009")
    assert result.code == 0 and str(path) in result.err and not find_files_containing(store, "P009")
    for start in (0, 4096):
        values = expected["P009"].to_numpy()[start : start + 8]
        assert not find_files_containing(store, values.tobytes())
    reader, rows = Store(store), np.arange(4096)
    np.testing.assert_array_equal(
        reader.read_layer("beta_raw", np.arange(9, 12), rows).T, expected.iloc[rows, 9:]
    )
    with pytest.raises(gpumeth.GpumethError, match="fails its checksum"):
        reader.read_layer("beta_raw", np.arange(9, 12))

    gpumeth.import_arrays(write_betas(tmp_path / "new.csv", ["Q001"], 9000, 1), store=store)
    actual = gpumeth.open(store)["beta_raw"].sel(sample=["Q001"]).to_pandas()
    assert_same_values(actual, read_table(tmp_path / "new.csv"))
    assert gpumeth.info(store)["status"] == {"ok": 12, "removed": 1}
    shutil.copy(backup, path)
    assert "has values of a removed sample" in cli("verify", store).err
    gpumeth.samples(store, remove="P009")
    assert gpumeth.verify(store).empty
    assert_same_values(read_layer(store, "beta_raw"), expected.drop(columns="P009"))


def test_remove_handles_missing_and_misplaced_shards(tmp_path):
    store = create_store(tmp_path / "s")
    gpumeth.correct(store, method="quantile")
    values = get_value_bytes(store, "P002")
    (store / "flags/c/0/0").unlink()
    (store / "beta_quantile/c/0/0").write_bytes(values)
    shutil.copy(store / "beta_raw/c/0/0", store / "beta_raw/c/0/1")
    gpumeth.samples(store, remove="P002")
    assert not find_files_containing(store, values)
    assert list(gpumeth.verify(store)["part"]) == ["beta_quantile", "beta_raw", "flags"]
    assert gpumeth.samples(store, exclude="P001")["excluded"].sum() == 1


def test_remove_handles_corrupt_sample_column(cli, tmp_path):
    store = create_store(tmp_path / "s", columns={"note": [f"secret of {name}" for name in IDS]})
    path = store / Store(store).metadata.get_vector("sample", "note").chunk_key
    path.write_bytes((backup := path.read_bytes())[:-9])
    result = cli("samples", store, "--remove", "P002")
    assert result.code == 0 and str(path) in result.err and not find_files_containing(store, "P002")
    path.write_bytes(backup)
    assert gpumeth.samples(store, remove="P002")["note"].count() == 11
    assert not find_files_containing(store, "P002") and gpumeth.verify(store).empty


@pytest.mark.slow
@pytest.mark.parametrize("error_value", ["#N/A", "#VALUE!", "#DIV/0!", "#NAME?"])
@pytest.mark.parametrize("template", ["sample_id\n{}\nP002\n", ",sample_id\n{},P001\n2,P002\n"])
def test_remove_rejects_spreadsheet_error_values(error_value, template, cli, tmp_path):
    store, path = create_store(tmp_path / "s"), tmp_path / "ids.csv"
    path.write_text(template.format(error_value))
    assert cli("samples", store, "--remove", path).code == 2
    assert list_ids(store) == IDS
