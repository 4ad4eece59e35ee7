"""Sample sheets, `--where`, and changing the samples."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import gpumeth
from gpumeth.io.sample_sheet.reader import match_sheet_rows, read_sample_sheet
from gpumeth.store.query import evaluate_condition
from support import assert_same_values, read_layer, read_table, snapshot_files

SHEET = (
    "Sample_Name,Sentrix_ID,Sentrix_Position,Sample_Plate,weight,code\n"
    "second,900000000001,R01C02,7,81.5,012\n"
    "first,900000000001,R01C01,7,60,345\n"
)
SHEET_VARIANTS = {
    "clean": SHEET,
    "sections": f"[Header],,\nInvestigator Name,Someone\n,,\n[Data],,,,,\n{SHEET}[Settings]\nA,B\n",
    "semicolons": SHEET.replace(",", ";").replace(".", ","),
    "tabs": SHEET.replace(",", "\t"),
    "windows": "\ufeff" + SHEET.replace("\n", "\r\n"),
    "title and blank rows": "Study 7, final\n\n" + SHEET.replace("\n", "\n,,,,,\n"),
    "case": SHEET.replace("Sentrix_ID", "sentrix id").replace("R0", "r0").replace("C0", "c0"),
    "other names": SHEET.replace("Sentrix_ID", "Slide").replace("Sentrix_Position", "Array"),
    "slide as a float": SHEET.replace("001,", "001.0,"),
    "padding": SHEET.replace(",", " , "),
    "repeated row": SHEET + SHEET.splitlines()[1],
    "basename": SHEET.replace("Sentrix_ID,Sentrix_Position", "Basename").replace(
        "900000000001,", "C:\\x\\900000000001_"
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("variant", SHEET_VARIANTS)
def test_sheet_format_variants_parse_identically(variant, study, tmp_path):
    (tmp_path / "sheet.csv").write_text(SHEET_VARIANTS[variant], newline="")
    table = gpumeth.samples(study.normalized_store, update=tmp_path / "sheet.csv")
    columns = ["Sample_Name", "slide", "position", "plate", "weight", "code"]
    assert table[columns].to_numpy()[:2].tolist() == [
        ["first", "900000000001", "R01C01", "7", 60, "345"],
        ["second", "900000000001", "R01C02", "7", 81.5, "012"],
    ]
    assert table["weight"].iloc[2:].isna().all()


@pytest.mark.parametrize(
    ("name", "row_count"),
    [("GSE147391", 16), ("GSE69852", 6), ("minfiData", 6), ("minfiDataEPIC", 3)],
)
def test_real_sheet_rows_match_sample_ids(name, row_count, data_directory):
    sheet = read_sample_sheet(data_directory / f"geo/samplesheet_{name}.csv")
    ids = "GSM1_" + sheet.table["Sentrix_ID"] + "_" + sheet.table["Sentrix_Position"]
    matched_rows = match_sheet_rows(sheet, pd.DataFrame(index=ids[::-1]))
    assert len(matched_rows) == row_count and (ids[matched_rows] == matched_rows.index).all()


def test_run_logs_sheet_mismatches_before_import(study, cli, tmp_path):
    lines = study.sheet.read_text().splitlines()
    extra_line = lines[1].replace("900000000001", "900000000077")
    (tmp_path / "sheet.csv").write_text("\n".join([*lines[:-1], lines[2], extra_line]))
    study.get_idat_path(0, "Red").unlink()
    result = cli(*study.run_arguments, "--samples", tmp_path / "sheet.csv")
    log_before_import = result.err.partition("Importing and normalizing")[0]
    assert "1 row with no sample: 900000000077_R01C01" in log_before_import
    assert f"no row for 1 sample: {study.ids[-1]}" in log_before_import
    assert "is unpaired" in log_before_import
    assert gpumeth.samples(study.store)["age"].notna().sum() == 13


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (SHEET.replace("900000000001", "123"), "matches no sample"),
        (SHEET.replace("900000000001", "9.00E+11"), "rounded the slide numbers"),
        (SHEET + "third,900000000001,R01C01,7,1,1\n", "Lines 3 and 4"),
        (SHEET.replace("code", "weight"), "more than one column named weight"),
        (SHEET.replace("first", "Doe, J"), "Line 3"),
        (SHEET.replace("81.5", '"1,234"'), "decimals or thousands"),
        (SHEET.splitlines()[0], "no rows"),
        (SHEET.replace("first", "caf\x81"), "not text in one of UTF-8"),
    ],
)
def test_invalid_sheet_is_rejected_without_writes(text, expected_message, study, cli, tmp_path):
    (tmp_path / "sheet.csv").write_text(text, "latin-1")
    before = gpumeth.info(study.normalized_store)
    for command in (
        ("samples", study.normalized_store, "--update"),
        (*study.run_arguments, "--samples"),
    ):
        result = cli(*command, tmp_path / "sheet.csv")
        assert result.code == 2 and expected_message in result.err and "sheet.csv" in result.err
    assert gpumeth.info(study.normalized_store) == before
    assert not study.store.exists()


@pytest.mark.parametrize("values", [("10,476", "10,863.5"), ("10.476", "10.863,5")])
def test_sheet_infers_decimal_separator_per_column(values, study):
    sheet = pd.DataFrame({"dose": values}, study.ids[:2])
    table = gpumeth.samples(study.normalized_store, update=sheet)
    assert table["dose"].dropna().tolist() == [10_476, 10_863.5]


@pytest.mark.slow
def test_sheet_edge_case_names_and_text_round_trip(study, tmp_path):
    names = ["../up", "beta", "Sex", "sex", "zarr.json", "größe (cm)", "excluded", "=cmd"]
    values = ["=1+1", "@x", "-2+3", 'say "hi", twice', "two\nlines", "ü", "-", "+"]
    sheet = pd.DataFrame([values], [study.ids[0]], names)
    table = gpumeth.samples(study.normalized_store, update=sheet)
    names[names.index("excluded")] = "sheet_excluded"
    assert table[names].iloc[0].tolist() == values and not table["excluded"].any()
    assert not (tmp_path / "up").exists()
    assert xr.open_zarr(study.normalized_store)["beta"].dims == ("probe", "sample")

    for suffix in ("csv", "tsv"):
        gpumeth.export(study.normalized_store, tmp_path / f"out.{suffix}", layer="samples")
        pd.testing.assert_frame_equal(
            gpumeth.samples(study.normalized_store, update=tmp_path / f"out.{suffix}"), table
        )
    exported_row = read_table(tmp_path / "out.csv")[["../up", "beta", "Sex", "'=cmd"]].iloc[0]
    assert exported_row.tolist() == ["'=1+1", "'@x", "'-2+3", "+"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1,200.5", "3"], [1200.5, 3]),
        (["1.200,5", "3,5"], [1200.5, 3.5]),
        (["1\xa0200,5", "-2e-3"], [1200.5, -0.002]),
        (["31/01/2024", "1/2/2024"], ["2024-01-31", "2024-02-01"]),
        (["1/31/2024", "1/2/2024"], ["2024-01-31", "2024-01-02"]),
        (["31 Jan 2024", "2-May-2024"], ["2024-01-31", "2024-05-02"]),
        (["2024/01/31", "2024.2.1"], ["2024-01-31", "2024-02-01"]),
        (["1/2/2024", "3/4/2024"], ["1/2/2024", "3/4/2024"]),
    ],
)
def test_sheet_parses_localized_numbers_and_dates(values, expected, study, caplog):
    store = study.normalized_store
    table = gpumeth.samples(store, update=pd.DataFrame({"x": values}, study.ids[:2]))
    assert table["x"].iloc[:2].tolist() == expected and table["x"].iloc[2:].isna().all()
    if values == expected:
        assert "the day or the month first" in caplog.text
        with pytest.raises(gpumeth.GpumethError, match="holds text"):
            gpumeth.samples(store, where="x > '2024-01-01'")
    elif isinstance(expected[0], str):
        assert len(gpumeth.samples(store, where="x == '2024-01-31' and x < '2025-01-01'")) == 1


def test_second_sheet_preserves_samples_with_same_id(tmp_path):
    def import_study(beta, age, **options):
        (tmp_path / "b.csv").write_text(f"id,SAMPLE 1,SAMPLE {age}\ncg1,{beta},0.5\n")
        (tmp_path / "s.csv").write_text(f"sample,age\nSAMPLE 1,{age}\nSAMPLE {age},{age}\n")
        files = {"store": tmp_path / "s", "samples": tmp_path / "s.csv"}
        gpumeth.import_arrays(tmp_path / "b.csv", **files, **options)

    import_study(0.1, 30)
    import_study(0.22, 40)  # its SAMPLE 1 is rejected
    import_study(0.333, 50, prefix="c_")
    expected_ages = {
        "SAMPLE 1": 30,
        "SAMPLE 30": 30,
        "SAMPLE 40": 40,
        "c_SAMPLE 1": 50,
        "c_SAMPLE 50": 50,
    }
    assert gpumeth.samples(tmp_path / "s")["age"].to_dict() == expected_ages


def test_sheet_join_ignores_related_sample_column(study):
    a, b, c = study.ids[:3]
    sheet = pd.DataFrame({"twin": [b, c, a], "sample": [a, b, "mistyped"], "x": [1, 2, 3]})
    table = gpumeth.samples(study.normalized_store, update=sheet)
    assert table["x"].dropna().to_dict() == {a: 1, b: 2}
    with pytest.raises(gpumeth.GpumethError, match="by barcode and on line 1 by sample"):
        gpumeth.samples(study.normalized_store, update=sheet.rename(columns={"twin": "barcode"}))


def test_sheet_array_column_without_positions_is_kept(study):
    sheet = pd.DataFrame({"Array": ["EPIC"]}, study.ids[:1])
    table = gpumeth.samples(study.normalized_store, update=sheet)
    assert table[["Array", "position"]].iloc[0].tolist() == ["EPIC", "R01C01"]


def test_exported_sample_table_is_valid_sheet(study, cli, tmp_path):
    gpumeth.export(study.normalized_store, tmp_path / "table.csv", layer="samples")
    result = cli(*study.run_arguments, "--samples", tmp_path / "table.csv", "--method", "bmiq")
    assert result.code == 0
    table = gpumeth.samples(study.store)
    assert table["age"].equals(gpumeth.samples(study.normalized_store)["age"])
    assert "beta_map" not in table


def test_sheet_dates_are_consistent_across_imports(study):
    sheet = pd.DataFrame({"collected": ["31/01/2024", "1/2/2024"]}, study.ids[:2])
    for index in range(2):
        gpumeth.import_arrays(
            study.get_idat_path(index), store=study.store, manifest=study.manifest, samples=sheet
        )
    assert gpumeth.samples(study.store)["collected"].tolist() == ["2024-01-31", "2024-02-01"]


def test_update_changes_only_listed_rows(study):
    ages = gpumeth.samples(study.normalized_store)["age"]
    sheet = pd.DataFrame({"age": [101]}, [study.ids[4]])
    table = gpumeth.samples(study.normalized_store, update=sheet)
    assert table["age"].tolist() == [*ages[:4], 101, *ages[5:]]


TABLE = pd.DataFrame(
    {
        "age": [30, 60, np.nan, 45],
        "sex": ["F", "M", "F", None],
        "slide": ["12", "12", "34", "56"],
        "a b": [1, 0, 1, 0],
    },
    pd.Index(list("wxyz"), name="sample_id"),
)


@pytest.mark.parametrize(
    ("condition", "expected_ids"),
    [
        ("age > 40", "xz"),
        ("age > 40 & sex == 'M'", "x"),
        ("30 < age <= 45 or sex = 'F'", "wyz"),
        ("not age > 40", "w"),
        ("sex != 'F'", "x"),
        ("slide == 12", "wx"),
        ("slide not in [12, '34']", "z"),
        ("age == '30'", "w"),
        ("age is None", "y"),
        ("`a b`", "wy"),
        ("~`a b` | age < `a b`", "xz"),
        ("sample_id in ('w', 'a&b')", "w"),
        ("import_duplicate_of is None", "wxyz"),
    ],
)
def test_where_selects_matching_rows(condition, expected_ids):
    assert "".join(TABLE.index[evaluate_condition(TABLE, condition)]) == expected_ids


@pytest.mark.parametrize(
    ("condition", "expected_message"),
    [
        ("sex == F", "Text needs quotes"),
        ("age >", "is not a condition"),
        ("age", "not a comparison"),
        ("age == 'old'", "holds numbers"),
        ("slide > 5", "holds text"),
        ("age == print('run')", "cannot use"),
        ("1 == 1", "must compare a column"),
    ],
)
def test_where_rejects_invalid_condition(condition, expected_message):
    with pytest.raises(gpumeth.GpumethError, match=expected_message):
        evaluate_condition(TABLE, condition)


def test_unknown_column_error_lists_user_columns_first(study, cli, tmp_path):
    gpumeth.samples(study.normalized_store, update=pd.DataFrame({"dose": [1]}, study.ids[:1]))
    for options in (("--test", "weight"), ("--test", "age", "--where", "weight > 1")):
        stderr = cli("ewas", study.normalized_store, *options, "--out", tmp_path / "hits.csv").err
        assert stderr.index("dose") < stderr.index("import_status")


def test_exclude_and_include_filter_export(study, cli, tmp_path):
    (tmp_path / "ids.txt").write_text(f"sample_id\n{study.ids[2]}\n\n")
    options = ("--exclude", ",".join(study.ids[:2]), "--exclude", tmp_path / "ids.txt")
    assert cli("samples", study.normalized_store, *options).code == 0
    assert cli("samples", study.normalized_store, "--include", study.ids[0]).code == 0
    result = cli("export", study.normalized_store, "--out", tmp_path / "b.csv")
    assert "Leaving out 2 samples marked as excluded" in result.err
    assert list(read_table(tmp_path / "b.csv")) == [study.ids[0], *study.ids[3:]]


def test_samples_unknown_id_aborts_all_changes(study, cli):
    options = ("--exclude", study.ids[1], "--remove", f"{study.ids[0]},nobody")
    result = cli("samples", study.normalized_store, *options)
    assert result.code == 2 and "no sample nobody" in result.err
    table = gpumeth.samples(study.normalized_store)
    assert len(table) == 14 and not table["excluded"].any()


@pytest.mark.slow
def test_remove_erases_data_and_prevents_reimport(study, cli):
    store, removed_id = study.normalized_store, study.ids[4]
    for note in ("secret-one", "secret-two"):
        gpumeth.samples(store, update=pd.DataFrame({"note": [note]}, [removed_id]))
    byte_patterns = [removed_id.encode(), b"secret-"]
    for method in ("gmqn+bmiq", "gmqn"):  # the second leaves the first on the disk for readers
        gpumeth.normalize(store, method=method, overwrite=True)
        for name, values in gpumeth.open(store).sel(sample=removed_id).items():
            if name != "flags":
                byte_patterns.append(values[:16].to_numpy().tobytes())
    expected = read_layer(store).drop(columns=removed_id)

    def search_patterns():
        content = b"".join(snapshot_files(store).values())
        return [pattern in content for pattern in byte_patterns]

    assert all(search_patterns())
    assert cli("samples", store, "--remove", removed_id).code == 0
    assert not any(search_patterns())
    assert cli("run", study.idats, "--store", store, "--samples", study.sheet).code == 0
    assert cli("samples", store, "--remove", removed_id).code == 0
    assert not any(search_patterns())
    pd.testing.assert_frame_equal(read_layer(store), expected)
    assert_same_values(xr.open_zarr(store)["beta"].to_pandas(), expected)
    assert gpumeth.verify(store).empty
