"""Tables of signals and betas in the layouts and encodings of public sources and spreadsheets."""

import gzip
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpumeth
from fake_geo import build_tar
from gpumeth import GpumethError
from gpumeth.io import decoding
from gpumeth.io.manifest.parser import parse_manifest
from gpumeth.io.matrix import text as table_text
from gpumeth.io.tables.bed import GenomicRegion, read_regions
from gpumeth.io.tables.indexed import read_sample_table
from support import assert_same_values, read_layer, read_table
from workbooks import write_workbook

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]
BETAS = pd.DataFrame({"A": [0.1, 0.9], "B": [0.2, 0.8]}, pd.Index(["cg01", "cg02"], name="ID_REF"))


@pytest.fixture
def cases_directory(data_directory):
    return data_directory.parent / "cases"


@pytest.fixture
def import_text(tmp_path, empty_cache):
    def import_file(text, encoding="utf-8", **options):
        (tmp_path / "array7.txt").write_bytes(text.encode(encoding))
        gpumeth.import_arrays(tmp_path / "array7.txt", store=tmp_path / "s", **options)
        return tmp_path / "s"

    return import_file


def test_import_names_gdc_samples_by_file_stem(cases_directory, hm27_manifest, tmp_path):
    paths = sorted(cases_directory.glob("gdc-headerless-betas/case*.txt"))
    result = gpumeth.import_arrays(paths, store=tmp_path / "s", manifest=hm27_manifest)
    assert list(result.index) == [path.stem for path in paths]
    for path in paths:
        expected = pd.read_csv(path, sep="\t", names=[path.stem], index_col=0)
        assert_same_values(read_layer(tmp_path / "s", "beta_raw"), expected)


@pytest.mark.parametrize(
    "text",
    [
        "cg01\tNA\ncg02\t0.5\n",
        "# level 3\ncg01,\ncg02,0.5\n",
        "Level 3 betas,\n,\ncg01,\ncg02,0.5\n",
        "cg01;NA\r\ncg02;0,5\r\n",
        "1 cg01 NA\n2 cg02 0.5\n",
        "cg01\tNA\tTP53\ncg02\t0.5\tMYC\n",
    ],
)
def test_import_reads_headerless_variants(text, import_text):
    actual = read_layer(import_text(text), "beta_raw")
    assert list(actual) == ["array7"]
    np.testing.assert_array_equal(actual["array7"], [np.nan, 0.5])


def test_import_reads_headerless_columns_in_stated_order(import_text):
    text = "cg01\t0.25\t0.5\ncg02\t0.5\t0\n"
    with pytest.raises(GpumethError, match=r"has no header.*`columns="):
        import_text(text)
    store = import_text(text, columns="beta,p")
    assert read_layer(store, "flags").to_dict("list") == {"array7": [1, 0]}


def test_import_skips_file_list_of_gdc_archive(tmp_path):
    files = {"MANIFEST.txt": b"id\tfilename\tsize\nu1\tu1/a.txt\t9\n", "u1/a.txt": b"cg01\t0.5\n"}
    (tmp_path / "gdc.tar.gz").write_bytes(build_tar(files, "w:gz"))
    result = gpumeth.import_arrays(tmp_path / "gdc.tar.gz", store=tmp_path / "s")
    assert result["status"].to_dict() == {"a": "ok"}


@pytest.mark.parametrize("name", ["merged.txt", "single.txt"])
def test_import_reads_tcga_header(name, cases_directory, hm27_manifest, tmp_path):
    path = cases_directory / "tcga-merged-two-row-header" / name
    expected = pd.read_csv(path, sep="\t", header=[0, 1], index_col=0).xs("Beta_value", 1, 1)
    result = gpumeth.import_arrays(path, store=tmp_path / "s", manifest=hm27_manifest)
    assert result["status"].to_dict() == dict.fromkeys(expected.columns, "ok")
    assert_same_values(read_layer(tmp_path / "s", "beta_raw"), expected)


@pytest.mark.parametrize(
    "header",
    [
        "Hybridization REF,A,A,B,B\nComposite Element REF,Beta_value,Distance,Beta_value,Distance",
        ",A,,B,\nID_REF,Beta,Coordinate,Beta,Coordinate",
        "Our study\nSample,A,A,B,B\nID_REF,Beta,Detection Pval,Beta,Detection Pval",
        ",Beta,Pval,Beta,Pval\nID_REF,A,A,B,B",
    ],
)
def test_import_reads_two_row_header_variants(header, import_text):
    store = import_text(f"{header}\ncg01,0.1,0,0.2,0\ncg02,0.9,1,0.8,1\n")
    assert list(gpumeth.samples(store).index) == ["A", "B"]
    assert_same_values(read_layer(store, "beta_raw"), BETAS)


@pytest.mark.parametrize(
    "header",
    [
        "IlmnID,beta,M,U",
        "Hybridization REF,array7,array7,array7\nComposite Element REF,Beta_Value,"
        "Methylated_Signal_Intensity (M),Un-Methylated_Signal_Intensity (U)",
    ],
)
def test_import_reads_signals_named_by_letter(header, import_text):
    store = import_text(f"{header}\ncg01,0.9,9000,1000\ncg02,0.1,500,4500\n")
    assert read_layer(store, "meth").to_dict("list") == {"array7": [9000, 500]}


def test_import_skips_gdc_annotation(import_text):
    header = "Composite Element REF\tBeta_value\tStart\tPosition_to_TSS\tFeature_Type"
    store = import_text(f"{header}\ncg01\t0.5\t7000\t-50\t.\n")
    assert read_layer(store, "beta_raw").to_dict("list") == {"array7": [0.5]}


def test_import_does_not_name_sample_after_title(import_text):
    store = import_text("Betas, study 7\nID_REF,Beta\ncg01,0.5\n")
    assert list(read_layer(store, "beta_raw")) == ["array7"]


def test_import_selects_raw_signals_among_measures(cases_directory, hm27_manifest, tmp_path):
    path = cases_directory / "one-array-many-measures/200000000001_R01C01_processed.csv"
    result = gpumeth.import_arrays(path, store=tmp_path / "s", manifest=hm27_manifest)
    assert result["status"].to_dict() == {path.stem: "ok"}
    for name, column in {"meth": "meth", "unmeth": "unmeth", "detection_p": "poobah_pval"}.items():
        expected = read_table(path)[column].to_frame(path.stem)
        assert_same_values(read_layer(tmp_path / "s", name), expected)


@pytest.mark.parametrize(
    "header", ["noob_beta,beta,pneg_ecdf_pval", "beta_bmiq,beta_raw,poobah_pval", "noob,raw,pval"]
)
def test_import_prefers_unprocessed_measure(header, import_text):
    store = import_text(f"IlmnID,{header}\ncg01,0.25,0.5,0\n")
    assert read_layer(store, "beta_raw").to_dict("list") == {"array7": [0.5]}


@pytest.mark.parametrize(
    ("header", "expected_message"),
    [
        ("beta,own_beta,other_beta,pval", "ambiguous"),
        ("own_meth,own_unmeth,meth,unmeth", "ambiguous"),
        ("noob_meth,noob_unmeth,swan_meth,swan_unmeth", "more than one column"),
    ],
)
def test_import_rejects_ambiguous_measures(header, expected_message, import_text):
    with pytest.raises(GpumethError, match=expected_message):
        import_text(f"IlmnID,{header}\ncg01,9000,200,9100,300\ncg02,200,9000,300,9100\n")


def test_export_masks_p_values_among_upper_bounds(cases_directory, hm27_manifest, tmp_path):
    path = cases_directory / "p-values-with-less-than/betas.txt"
    gpumeth.import_arrays(path, store=tmp_path / "s", manifest=hm27_manifest)
    gpumeth.export(tmp_path / "s", tmp_path / "o.csv", mask="detection")
    table = pd.read_csv(path, sep="\t", index_col=0)
    expected = table[["S1", "S2", "S3"]].mask(table.filter(like="pval").to_numpy() == "0.31")
    assert expected.isna().sum(axis=None) == 3
    assert_same_values(read_table(tmp_path / "o.csv"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("bound_text", "expected"),
    [("<1E-16", 1e-16), ("< 2.22e-16", 2.22e-16), ("<.001", 0.001), ("<0.01", 0.01)],
)
def test_import_reads_upper_bound_as_detected(bound_text, expected, is_transposed, import_text):
    table = pd.DataFrame({"A": [0.5, 0.25], "A Pval": [bound_text, "0.01"]}, BETAS.index)
    store = import_text((table.T if is_transposed else table).to_csv(quoting=int(is_transposed)))
    np.testing.assert_allclose(read_layer(store, "detection_p")["A"], [expected, 0.01], rtol=2e-7)
    assert read_layer(store, "flags")["A"].tolist() == [0, 1]


def test_import_reads_upper_bound_in_first_column(import_text):
    store = import_text("A Pval,A,ID\n<1E-16,0.5,cg01\n0.5,0.5,cg02\n<1E-16,0.5,cg03\n")
    assert read_layer(store, "flags")["A"].tolist() == [0, 1, 0]


def test_import_reads_upper_bound_in_late_block(import_text, monkeypatch):
    monkeypatch.setattr(table_text, "_MAX_BLOCK_BYTES", 1000)
    rows = "".join(f"cg{number},0.5,0.02\n" for number in range(500))
    flags = read_layer(import_text(f"ID,A,A Pval\n{rows}cg999,0.5,<1e-9\n"), "flags")["A"]
    assert list(flags.index[flags == 0]) == ["cg999"]


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        ("0.5,<0.05", r"<0\.05, which does not say"),
        ("<0.01,0", "Only detection p-values may be upper bounds"),
        ("0.5,≤1E-16", "holds '≤1E-16'"),
        ("0.5,1 x 10^-16", r"holds '1 x 10\^-16'"),
    ],
)
def test_import_rejects_invalid_upper_bound(row, expected_message, import_text):
    with pytest.raises(GpumethError, match=expected_message):
        import_text(f"ID,A,A Pval\ncg01,{row}\ncg02,{row}\n")


def test_import_rejects_mixed_decimal_marks(cases_directory, cli, tmp_path):
    result = cli(
        "import", cases_directory / "defaults/signals_mixed_marks.tsv", "--store", tmp_path / "s"
    )
    assert result.code == 2 and "26.663, where '.' may separate thousands" in result.err
    assert not (tmp_path / "s").exists()


@given(st.text("abZ09,;\t\n .üéÅßµ°±½€\xa0", min_size=1), st.sampled_from(ENCODINGS))
def test_decode_text_round_trips_short_text(text, encoding):
    text = text.replace("ß", "ß ")  # in Windows-1252, ß and a symbol form a UTF-8 sequence
    text = text.replace("é", "é ").replace("Å", "Å ")
    assert decoding.decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("sample_bytes", [20, 22, 24])
def test_convert_to_utf8_handles_split_character(encoding, sample_bytes):
    text = "ü, a€€" * 20
    stream = decoding.convert_to_utf8(io.BytesIO(f"é, {text}".encode(encoding)), sample_bytes)
    assert stream.read().decode("utf-8-sig") == f"é, {text}"


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_import_reads_encoding(encoding, is_transposed, import_text):
    expected = BETAS.set_axis(["Zürich", "Malmö"], axis=1)
    text = (expected.T if is_transposed else expected).to_csv(sep="\t", lineterminator="\r\n")
    assert_same_values(
        read_layer(import_text(f"Étude 7\r\n{text}", encoding), "beta_raw"), expected
    )


def test_convert_to_utf8_does_not_seek():
    class UnseekableStream(io.BytesIO):
        def seek(self, *_):
            raise io.UnsupportedOperation

    content = b"cg01,0.5\n" * 9
    assert decoding.convert_to_utf8(UnseekableStream(content), 20).read() == content


def test_import_reads_long_compressed_utf16_table(tmp_path):
    values = np.random.default_rng(0).random((30_000, 2)).round(4)
    expected = pd.DataFrame(values, [f"cg{index}" for index in range(len(values))], ["é", "B"])
    (tmp_path / "t.gz").write_bytes(gzip.compress(expected.to_csv().encode("utf-16"), 1))
    gpumeth.import_arrays(tmp_path / "t.gz", store=tmp_path / "s")
    assert_same_values(read_layer(tmp_path / "s", "beta_raw"), expected)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_import_reads_series_matrix_encoding(encoding, data_directory, import_text):
    text = (data_directory / "geo/GSE158089_series_matrix_head.txt").read_text("utf-8")
    store = import_text(text.encode("ascii", "ignore").decode().replace("NPC_1", "µ1"), encoding)
    assert read_layer(store, "beta_raw").shape == (6, 14)
    assert gpumeth.samples(store)["geo_title"].iloc[2] == "µ1"


def test_parse_manifest_reads_utf16(tmp_path):
    text = "Probe_ID\tM\tU\tcol\ncg01\tNA\t11\t2\ncg02\t13\t12\tG\n"
    for encoding in ("utf-8", "utf-16"):
        (tmp_path / encoding).write_text(text, encoding)
    expected, actual = (parse_manifest(tmp_path / name).probes for name in ("utf-8", "utf-16"))
    pd.testing.assert_frame_equal(actual, expected)


KEY_TAB = pd.DataFrame({"code": ["case", "control"], "value": [1, 0]})


def test_import_reads_betas_and_samples_from_one_workbook(tmp_path):
    sheet = pd.DataFrame({"sample": ["B", "A"], "age": [50, 40]})
    path = write_workbook(tmp_path / "b.xlsx", key=KEY_TAB, betas=BETAS.reset_index(), who=sheet)
    gpumeth.import_arrays(path, store=tmp_path / "s", samples=path)
    assert gpumeth.samples(tmp_path / "s")["age"].to_dict() == {"A": 40, "B": 50}
    assert_same_values(read_layer(tmp_path / "s", "beta_raw"), BETAS)


def test_import_reads_named_tab(cli, tmp_path):
    tabs = {"raw": (BETAS / 2).reset_index(), "final": BETAS.reset_index()}
    command = ("import", write_workbook(tmp_path / "b.xlsx", **tabs), "--store", tmp_path / "s")
    assert "Its tabs: raw, final" in cli(*command, "--sheet-name", "last").err
    assert cli(*command, "--sheet-name", "Final").code == 0
    assert_same_values(read_layer(tmp_path / "s", "beta_raw"), BETAS)


def test_import_rejects_sheet_name_without_workbook(import_text):
    with pytest.raises(GpumethError, match="neither `samples` nor an input is a workbook"):
        import_text(BETAS.to_csv(), sheet_name="betas")


def test_clocks_reads_matching_or_named_tab(tmp_path):
    weights = pd.DataFrame({"probe_id": ["intercept", "cg01"], "weight": [1, 10]})
    path = write_workbook(tmp_path / "own.xlsx", key=KEY_TAB, first=weights)
    assert gpumeth.clocks(BETAS, clock=path)["own"].tolist() == pytest.approx([2, 3])
    write_workbook(path, first=weights, second=weights.assign(weight=[0, 100]))
    with pytest.raises(GpumethError, match=r"first, second\. Choose one with `sheet_name`"):
        gpumeth.clocks(BETAS, clock=path)
    actual = gpumeth.clocks(BETAS, clock=path, sheet_name="second")["own"]
    assert actual.tolist() == pytest.approx([10, 20])
    with pytest.raises(GpumethError, match="`clock` is not a workbook"):
        gpumeth.clocks(BETAS, sheet_name="second")


def test_cells_reads_named_tab(tmp_path):
    ids = pd.Index([f"cg{index}" for index in range(20)], name="probe_id")
    panel = pd.DataFrame(np.random.default_rng(0).random((20, 2)), ids, ["T", "B"])
    tabs = {"old": (1 - panel).reset_index(), "new": panel.reset_index()}
    path = write_workbook(tmp_path / "panel.xlsx", **tabs)
    actual = gpumeth.cells(panel @ [0.25, 0.75], panel=path, sheet_name="new", method="cp")
    assert actual[["T", "B"]].iloc[0].tolist() == pytest.approx([0.25, 0.75], abs=1e-6)


def test_table_readers_select_matching_tab(tmp_path):
    notes = pd.DataFrame({"Notes": ["made in May"]})
    factors = pd.DataFrame({"sample": ["A", "B"], "age": [40, 50]})
    path = write_workbook(tmp_path / "f.xlsx", notes=notes, key=KEY_TAB, factors=factors)
    assert read_sample_table(path)["age"].to_dict() == {"A": 40, "B": 50}
    regions = pd.DataFrame({"chrom": ["chr6"], "start": [100], "end": [200]})
    write_workbook(path, notes=notes, regions=regions)
    assert read_regions([path]) == [GenomicRegion("CHR6", 101, 200)]
