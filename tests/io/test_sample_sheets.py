"""Sample sheet formats, updates, ids, and `--where` on sheet columns."""

import time

import pandas as pd
import pytest

import gpumeth
from gpumeth import GpumethError
from gpumeth.io.sample_sheet.reader import (
    convert_frame_to_sheet,
    match_sheet_rows,
    read_sample_sheet,
)
from gpumeth.io.tables.indexed import read_sample_table
from gpumeth.io.tables.results import read_result_table
from gpumeth.io.tables.writer import resolve_table_file
from gpumeth.store.query import evaluate_condition
from gpumeth.utils.type_inference import infer_column_dtype, is_id_name
from support import snapshot_files
from workbooks import write_workbook


@pytest.fixture
def cases_directory(data_directory):
    return data_directory.parent / "cases"


@pytest.fixture
def store(cases_directory, tmp_path):
    defaults_directory = cases_directory / "defaults"
    gpumeth.import_arrays(
        defaults_directory / "betas.csv",
        store=tmp_path / "s",
        samples=defaults_directory / "sheet.csv",
    )
    return tmp_path / "s"


@pytest.fixture
def write_text(tmp_path):
    def write_file(text, name="sheet.csv"):
        (tmp_path / name).write_text(text, "utf-8")
        return tmp_path / name

    return write_file


@pytest.mark.parametrize("name", ["sheet_utf16.txt", "sheet_cp1252.csv"])
def test_read_sheet_decodes_excel_encodings(name, cases_directory):
    actual = read_sample_sheet(cases_directory / "defaults" / name).table
    pd.testing.assert_frame_equal(
        actual, read_sample_sheet(cases_directory / "defaults/sheet.csv").table
    )
    assert actual["site"].iloc[0] == "Zürich"


def test_read_sheet_decodes_late_cp1252_character(tmp_path):
    rows = "".join(f"sample{index},Basel\n" for index in range(30_000))
    (tmp_path / "s.csv").write_text(f"sample,site\n{rows}last,Malmö\n", "cp1252")
    assert read_sample_sheet(tmp_path / "s.csv").table["site"].iloc[-1] == "Malmö"


@pytest.mark.parametrize("name", ["study.sdrf.txt", "renamed.sdrf.txt"])
def test_import_reads_sdrf(name, cases_directory, data_directory, hm27_manifest, tmp_path):
    sheet = cases_directory / "sdrf-sheet" / name
    gpumeth.import_arrays(
        data_directory / "idat/HM27", store=tmp_path / "s", samples=sheet, manifest=hm27_manifest
    )
    actual = gpumeth.samples(tmp_path / "s")
    expected = pd.read_csv(sheet, sep="\t").groupby("Assay Name").first()
    assert len(actual) == 4
    for key in ("sex", "age"):
        assert actual[key].to_dict() == expected[f"Characteristics[{key}]"].to_dict()


def test_match_rows_merges_consistent_channel_rows(write_text):
    text = "file,dye,md5,age\nA_Grn.idat,Cy3,a1,30\nA_Red.idat,Cy5,b2,30\n"
    sheet = read_sample_sheet(write_text(text))
    assert sheet.table.loc[match_sheet_rows(sheet, pd.DataFrame(index=["A"]))["A"], "age"] == "30"
    with pytest.raises(GpumethError, match="Lines 2 and 3"):
        match_sheet_rows(
            read_sample_sheet(write_text(text.replace("2,30", "2,31"))), pd.DataFrame(index=["A"])
        )


def test_import_takes_matching_tab(cases_directory, data_directory, hm27_manifest, tmp_path):
    path = cases_directory / "workbook-with-several-tabs/sheet.xlsx"
    gpumeth.import_arrays(
        data_directory / "idat/HM27", store=tmp_path / "s", samples=path, manifest=hm27_manifest
    )
    expected = pd.read_excel(path, "samples", engine="openpyxl").iloc[:, -1]
    assert sorted(gpumeth.samples(tmp_path / "s")[expected.name]) == sorted(expected)


def test_update_requires_sheet_name_for_ambiguous_tabs(store, cli, tmp_path):
    sheet = pd.DataFrame({"sample": ["P001"], "age": [1]})
    tabs = {"notes": pd.DataFrame(columns=["May"]), "old": sheet, "new": sheet.assign(age=2)}
    command = ("samples", store, "--update", write_workbook(tmp_path / "u.xlsx", **tabs))
    result = cli(*command)
    assert result.code == 2 and "old, new. Choose one with --sheet-name" in result.err
    assert cli(*command, "--sheet-name", "new").code == 0
    assert gpumeth.samples(store)["age"]["P001"] == 2


def test_pipeline_passes_sheet_name(cases_directory, write_text, tmp_path):
    sheet = pd.DataFrame({"sample": ["P001"], "age": [1]})
    write_workbook(tmp_path / "u.xlsx", old=sheet, new=sheet.assign(age=2))
    text = f'store = "s"\n[import]\ninputs = "{cases_directory}/defaults/betas.csv"\n'
    gpumeth.run_pipeline(write_text(f'{text}samples = "u.xlsx"\nsheet_name = "new"\n', "p.toml"))
    assert gpumeth.samples(tmp_path / "s")["age"]["P001"] == 2


def test_update_rejects_stray_quote(store, cases_directory, cli):
    snapshot = snapshot_files(store)
    result = cli("samples", store, "--update", cases_directory / "defaults/stray_quote.csv")
    assert result.code == 2 and "Line 3 of" in result.err and "quote" in result.err
    assert snapshot_files(store) == snapshot


@pytest.mark.parametrize(
    "rows",
    [
        'A,1,"x\nB,2,y\nC,3,"z\n',
        'A,1,"x\nB,2,5"\nC,3,z\n',
        'A,1,"x\nB,2,y\nC,3,"y, z"\n',
        'A,1,"x\n' + "B,2,y\n" * 30_000,
    ],
    ids=["two opening", "closed by inches", "before a quoted cell", "long"],
)
def test_read_sheet_rejects_quote_that_joins_rows(rows, write_text):
    with pytest.raises(GpumethError, match=r"Line 2 of .* opens a quote"):
        read_sample_sheet(write_text(f"sample,age,note\n{rows}"))


def test_read_sheet_accepts_multiline_cell(write_text):
    cells = read_sample_sheet(write_text('sample,age,note\nA,1,"x, y\nz"\nB,2,5" tall\n')).table
    assert cells["note"].tolist() == ["x, y\nz", '5" tall']


@pytest.mark.parametrize("header", ["Case", "CASE ", "case."])
def test_update_matches_normalized_column_name(header, store, write_text):
    columns = list(gpumeth.samples(store))
    table = gpumeth.samples(store, update=write_text(f"Sample ID,{header}\nP001,1\n"))
    assert list(table) == [*columns, "Sample ID"]
    assert table["case"].tolist()[:3] == [1, 1, 0]


def test_update_keeps_distinct_columns_separate(store, write_text):
    gpumeth.samples(store, update=write_text("sample_id,CD4+,dose 1.5,cell type\nP001,1,1,a\n"))
    update = write_text("sample_id,CD4-,dose 15,Cell.Type\nP001,2,2,b\n")
    row = gpumeth.samples(store, update=update).loc["P001"]
    assert row[["CD4+", "CD4-", "dose 1.5", "dose 15", "cell type"]].tolist() == [1, 2, 1, 2, "b"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("id;x;bmi\nA;3.450;22,5\nB;950;31\n", [3450, 950]),
        ("id\tx\tbmi\nA\t3.450\t22,5\nB\t950\t31\n", [3450, 950]),
        ("id;x\nA;3,450\nB;950\n", [3.45, 950]),
        ("id;x;bmi\nA;3,450;22.5\nB;950;31\n", [3450, 950]),
        ('id,x,bmi\nA,"3,450",22.5\nB,950,31\n', [3450, 950]),
        ("id;x;bmi\nA;3.450;22.5\nB;950;31\n", [3.45, 950]),
        ("id,x\nA,3.450\nB,950\n", [3.45, 950]),
        ("id;x;bmi\nA;3.450;22,5\nB;0.5;31\n", [3.45, 0.5]),
        ("id;x;family\nA;3,450;1.1\nB;950;1.2\n", [3.45, 950]),
    ],
)
def test_read_sheet_infers_decimal_mark(text, expected, write_text):
    assert (
        infer_column_dtype(read_sample_sheet(write_text(text)).table["x"], "x").tolist() == expected
    )


@pytest.mark.parametrize(
    "text", ["id;x\nA;3.450\nB;950\n", "id\tx\nA\t3,450\nB\t950\n", "id;x;y;z\nA;3.450;0,5;0.5\n"]
)
def test_read_sheet_rejects_ambiguous_mark(text, write_text):
    with pytest.raises(GpumethError, match=r"3.450 on line 2, where .* decimals or thousands"):
        read_sample_sheet(write_text(text))


def test_read_sheet_preserves_workbook_decimals(tmp_path):
    sheet = pd.DataFrame({"id": ["A", "B"], "x": [3.451, 950], "y": ["22,5", "3"]})
    cells = read_sample_sheet(write_workbook(tmp_path / "s.xlsx", sheet=sheet)).table
    assert cells["x"].tolist() == ["3.451", "950"]


@pytest.mark.parametrize(
    "name", ["family", "FID", "SubjectID", "famid", "donor number", "Characteristics[individual]"]
)
def test_is_id_name_accepts_identifier_columns(name):
    assert is_id_name(name)


@pytest.mark.parametrize("name", ["age", "lipid", "uric acid", "family_history", "patient age"])
def test_is_id_name_rejects_other_columns(name):
    assert not is_id_name(name)


def test_store_and_export_preserve_id_text(store, write_text, tmp_path):
    text = "sample_id,family,kin,subject,donor\nP001,1.1,2.1,007,1\nP002,1.10,2.10,7,-1\n"
    expected = pd.read_csv(write_text(text), dtype="str", index_col=0)
    tables = [gpumeth.samples(store, update=tmp_path / "sheet.csv")]
    for name in ("o.csv", "o.parquet"):
        gpumeth.export(store, tmp_path / name, layer="samples")
    tables.append(pd.read_csv(tmp_path / "o.csv", dtype="str", index_col=0))
    tables.append(pd.read_parquet(tmp_path / "o.parquet").set_index("sample_id"))
    for table in tables:
        pd.testing.assert_frame_equal(table.loc[expected.index, expected.columns], expected)
    for condition in ("family == 1.10", "kin == '2.10'", "kin in [2.10]", "subject != 007"):
        assert list(gpumeth.samples(store, where=condition).index) == ["P002"]


def test_update_unifies_float_and_integer_ids(store, write_text):
    gpumeth.samples(store, update=write_text("sample_id,subject\nP001,7\n"))
    table = gpumeth.samples(store, update=write_text("sample_id,subject\nP002,7.0\nP003,\n"))
    assert table["subject"].dropna().tolist() == ["7", "7"]


def test_dtype_inference_accepts_trailing_zeros():
    actual = infer_column_dtype(pd.Series(["22.5", "22.50", "31"], name="bmi"), "bmi")
    assert actual.tolist() == [22.5, 22.5, 31]


def test_update_composes_decomposed_accents(store, write_text):
    gpumeth.samples(store, update=write_text("sample_id,site\nP002,Zu\u0308rich\n"))
    assert len(gpumeth.samples(store, where="site == 'Zürich'")) == 5


def test_successive_updates_preserve_id_text(store, write_text):
    gpumeth.samples(store, update=write_text("sample_id,family,bmi\nP001,1.10,22.5\n"))
    table = gpumeth.samples(store, update=write_text("sample_id,family,bmi\nP002,1.1,22.50\n"))
    assert table[["family", "bmi"]].to_numpy()[:2].tolist() == [["1.10", 22.5], ["1.1", 22.5]]


def test_import_preserves_numeric_sample_ids(write_text, tmp_path):
    ids = ["1.1", "1.10", "007", "7"]
    betas = write_text(f"probe_id,{','.join(ids)}\ncg01,0.1,0.2,0.3,0.4\n", "betas.csv")
    sheet = write_text("sample,age\n7,4\n007,3\n1.10,2\n1.1,1\n")
    gpumeth.import_arrays(betas, store=tmp_path / "s", samples=sheet)
    expected = dict(zip(ids, [1, 2, 3, 4], strict=True))
    assert gpumeth.samples(tmp_path / "s")["age"].to_dict() == expected
    table = read_sample_table(write_text(",age\n1.10,2\n2.20,3\n"))
    assert table.index.tolist() == ["1.10", "2.20"]


@pytest.mark.parametrize(
    "text",
    [
        '"","sample","age"\n"1",2,20\n"2",1,10\n',
        '"sample" "age"\n"1" 2 20\n"2" 1 10\n',
        ",sample,age\n0,2,20\n1,1,10\n",
        ",Unnamed: 0,X,sample,age\n0,4,1,2,20\n1,9,2,1,10\n",
        "sample,age,...1\n2,20,1\n1,10,2\n",
    ],
)
def test_read_sheet_drops_row_number_column(text, write_text):
    sheet = read_sample_sheet(write_text(text))
    assert list(sheet.table) == ["sample", "age"]
    assert match_sheet_rows(sheet, pd.DataFrame(index=["1", "2"])).to_dict() == {"2": 2, "1": 3}
    assert read_sample_table(write_text(text)).to_dict() == {"age": {"2": 20, "1": 10}}


def test_match_rows_rejects_row_numbers_as_ids(write_text):
    with pytest.raises(GpumethError, match="matches no sample"):
        match_sheet_rows(
            read_sample_sheet(write_text(",age\n1,50\n2,60\n")), pd.DataFrame(index=["1", "2"])
        )
    with pytest.raises(GpumethError, match="may hold row numbers"):
        read_sample_table(write_text(",age,bmi\n1,2,22\n2,1,30\n"))
    sheet = read_sample_sheet(write_text(",age\n1000123,50\n1000007,50\n"))
    assert match_sheet_rows(sheet, pd.DataFrame(index=["1000007"])).to_dict() == {"1000007": 3}


def test_sheet_from_frame_ignores_filtered_row_index():
    frame = pd.DataFrame({"sample_id": ["9", "2", "1"], "age": [90, 20, 10]}).query("age < 50")
    sheet = convert_frame_to_sheet(frame)
    assert list(sheet.table) == ["sample_id", "age"]
    assert match_sheet_rows(sheet, pd.DataFrame(index=["1", "2"])).to_dict() == {"2": 1, "1": 2}


def test_covariate_table_drops_row_numbers(cases_directory):
    actual = read_sample_table(cases_directory / "defaults/covariates_from_r.csv")
    pd.testing.assert_frame_equal(
        actual, read_sample_table(cases_directory / "defaults/covariates_plain.csv")
    )


@pytest.mark.slow
@pytest.mark.parametrize("command", [gpumeth.import_arrays, gpumeth.run])
def test_rerun_keeps_update_but_applies_edit(command, cases_directory, write_text, tmp_path):
    text = (cases_directory / "defaults/sheet.csv").read_text("utf-8").replace("22.5", "22.50")

    def run_with_sheet(sheet_text):
        command(
            cases_directory / "defaults/betas.csv",
            store=tmp_path / "s",
            samples=write_text(sheet_text),
        )
        return gpumeth.samples(tmp_path / "s").loc["P001", ["age", "bmi", "smoker"]].tolist()

    assert run_with_sheet(text) == [34, 22.5, "yes"]
    for age in (35, 36):
        update = write_text(f"sample_id,age,bmi,smoker\nP001,{age},23,no\n", "update.csv")
        gpumeth.samples(tmp_path / "s", update=update)
    assert run_with_sheet(text) == [36, 23, "no"]
    assert run_with_sheet(text.replace(",34,", ",40,")) == [40, 23, "no"]
    assert run_with_sheet(text) == [34, 23, "no"]


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_table_writer_formats_booleans_for_r_and_pandas(suffix, tmp_path):
    frame = pd.DataFrame({"passed": [True, False]}, pd.Index(["A", "B"], name="sample_id"))
    resolve_table_file(path := tmp_path / f"t.{suffix}").write_frame(frame)
    assert path.read_text().replace("\t", ",") == "sample_id,passed\nA,TRUE\nB,FALSE\n"
    pd.testing.assert_frame_equal(
        pd.read_csv(path, sep="[,\t]", engine="python", index_col=0), frame
    )
    for text in (path.read_text(), path.read_text().lower()):
        path.write_text(text)
        assert read_result_table(path)["passed"].tolist() == [True, False]


def test_qc_table_formats_booleans_for_r(store, tmp_path):
    expected = gpumeth.qc(store, out=tmp_path / "qc.csv")["passed"]
    actual = pd.read_csv(tmp_path / "qc.csv", dtype="str")["passed"]
    assert actual.tolist() == ["TRUE" if passed else "FALSE" for passed in expected]


SAMPLE_TABLE = pd.DataFrame(
    {
        "age": ["09", "60", "unknown", "55.5", "."],
        "smoker": ["yes", "no", "no", None, "yes"],
        "flag": ["TRUE", "false", "TRUE", None, "FALSE"],
        "stage": ["1", "2a", "2", "1", "unknown"],
        "seen": ["2024-01-02", "unknown", "2025-01-01", None, "2023-01-01"],
        "subject": ["1", "2", "10", "1", "3"],
        "qc_status": ["ok"] * 5,
    },
    pd.Index(list("vwxyz"), name="sample_id"),
)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("age > 50", "wy"),
        ("50 >= age", "v"),
        ("not age > 50", "v"),
        ("age == 9", "v"),
        ("age != 60", "vy"),
        ("age in [9, 55.5]", "vy"),
        ("age == 'unknown'", "x"),
        ("age is None", "xz"),
        ("stage != 1", "wx"),
        ("smoker", "vz"),
        ("smoker != ''", "vwxz"),
        ("flag == TRUE", "vx"),
        ("flag != True", "wz"),
        ("seen < '2024-06-01'", "vz"),
        ("subject > 2", "xz"),
        ("subject < age", "vwy"),
        ("qc_status != 'failed'", "vwxyz"),
        ("sample_id not in ['v', 'elsewhere']", "wxyz"),
    ],
)
def test_query_evaluates_text_columns(condition, expected):
    assert "".join(SAMPLE_TABLE.index[evaluate_condition(SAMPLE_TABLE, condition)]) == expected


@pytest.mark.parametrize(
    "condition",
    [
        "smoker != 'Yes'",
        "smoker not in ['yes', 'N']",
        "smoker != 1",
        "age > 50 or smoker == 'yes '",
        "qc_status != 'fail'",
        "sample_id != 'vv'",
        "sample_id not in ['v', 'W']",
    ],
)
def test_query_rejects_absent_value(condition):
    with pytest.raises(GpumethError, match="names a value that does not exist"):
        evaluate_condition(SAMPLE_TABLE, condition)


def test_where_error_lists_existing_values(store, cli):
    result = cli("samples", store, "--where", "smoker != 'Yes'")
    assert result.code == 2 and "No sample has the smoker 'Yes'. Its values: 'yes'" in result.err


def test_where_accepts_removed_id(store):
    gpumeth.samples(store, remove="P001")
    assert len(gpumeth.samples(store, where="sample_id != 'P001'")) == 7


@pytest.mark.slow
@pytest.mark.parametrize(
    "condition",
    [
        "not " * 3000 + "age > 1",
        "not " * 500 + "age > 1",
        "(" * 3000 + "age > 1" + ")" * 3000,
        " or ".join(["age > 1"] * 3000),
        " < ".join(["age"] * 3000),
        "age > " + " + ".join(["1"] * 3000),
    ],
    ids=["not", "fewer not", "parentheses", "or", "chain", "sum"],
)
def test_where_rejects_oversized_condition_quickly(condition, store, cli):
    start_time = time.process_time()
    result = cli("samples", store, "--where", condition)
    assert time.process_time() - start_time < 2
    assert result.code == 2 and "levels of nesting" in result.err and len(result.err) < 1000


def test_query_accepts_long_list():
    assert evaluate_condition(SAMPLE_TABLE, f"age in {list(range(3000))}").sum() == 2
