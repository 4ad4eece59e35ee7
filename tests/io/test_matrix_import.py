"""Import of signal and beta tables in common format variants."""

import gzip
import re

import numpy as np
import pandas as pd
import pytest

import gpumeth
from gpumeth.io.matrix import text as table_text
from support import assert_same_values, read_layer, read_table

BETA_CSV = "probe_id,A,B 2\ncg01,0.1,0.25\ncg02,,0.5\nch.1.2F,1,0.75\nrs3,0,1e-3\n"
EXPECTED_BETAS = pd.DataFrame(
    {"A": [0.1, np.nan, 1, 0], "B 2": [0.25, 0.5, 0.75, 1e-3]}, ["cg01", "cg02", "ch.1.2F", "rs3"]
)


def add_row_numbers(text):
    return "".join(f"{index or ''},{line}\n" for index, line in enumerate(text.splitlines()))


FORMAT_VARIANTS = {
    "clean": BETA_CSV,
    "tabs": BETA_CSV.replace(",", "\t"),
    "pipes": BETA_CSV.replace(",", "|"),
    "decimal commas": re.sub(r"(?<=0)\.", ",", BETA_CSV.replace(",", ";")),
    "windows": "\ufeff" + BETA_CSV.replace("\n", "\r\n"),
    "old mac": BETA_CSV.replace("\n", "\r"),
    "title": "Betas of study 7\n\n" + BETA_CSV,
    "padded title": "Betas, study 7,\n,,\n" + BETA_CSV + ",,\nExported today,,\n",
    "comments": "# made by hand\n" + BETA_CSV + "# end\n",
    "empty rows": BETA_CSV.replace("\n", "\n\n,,\n"),
    "quoted": re.sub(r"[^,\n]+", r'"\g<0>"', BETA_CSV),
    "spaces": BETA_CSV.replace(",", ", "),
    "NA": BETA_CSV.replace(",,", ",NA,"),
    "null": BETA_CSV.replace(",,", ",null,"),
    "unnamed ids": BETA_CSV.replace("probe_id", ""),
    "header one short": BETA_CSV.replace("probe_id,", ""),
    "row numbers": add_row_numbers(BETA_CSV),
    "trailing separators": BETA_CSV.replace("\n", ",\n"),
    "annotation": BETA_CSV.replace("\n", ",TP53,17\n").replace("2,TP53,17", "2,Gene,CHR", 1),
    "units": BETA_CSV.replace("2\n", "2\n,(beta),(beta)\n", 1),
    "total": BETA_CSV + "Total,1.1,1.501\n",
    "no final newline": BETA_CSV.strip(),
}


def import_text(text, tmp_path, **options):
    (tmp_path / "table.txt").write_text(text, newline="")
    return gpumeth.import_arrays(tmp_path / "table.txt", store=tmp_path / "s", **options)


@pytest.mark.slow
@pytest.mark.parametrize("variant", FORMAT_VARIANTS)
def test_import_reads_same_betas_from_format_variants(variant, tmp_path):
    import_text(FORMAT_VARIANTS[variant], tmp_path)
    actual = read_layer(tmp_path / "s", "beta_raw")
    assert actual.shape == EXPECTED_BETAS.shape
    assert_same_values(actual, EXPECTED_BETAS)


@pytest.mark.parametrize("header", ["id,1,2", "Title\nid,1,2", ",1,2"])
def test_import_accepts_custom_ids_and_numeric_names(header, tmp_path):
    import_text(f"{header}\nOSM_P188_F,0.1,0.2\nEVI2A,0.3,0.4\nx9,0.5,0.6\n", tmp_path)
    expected = pd.DataFrame(
        {"1": [0.1, 0.3, 0.5], "2": [0.2, 0.4, 0.6]}, ["OSM_P188_F", "EVI2A", "x9"]
    )
    assert_same_values(read_layer(tmp_path / "s", "beta_raw"), expected)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "is empty"),
        ("probe_id,A,B\n", "not a table of probes"),
        (BETA_CSV.split("\n", 1)[1], "has no header"),
        (BETA_CSV + "cg09,0.5", "may be truncated"),
        (BETA_CSV + "cg01,0.5,0.5\n", "repeats probe ids: cg01"),
        (BETA_CSV + ",0.5,0.5\n", "values with no probe id"),
        (BETA_CSV.replace("0.5", "0.5x"), "column B 2 holds '0.5x'"),
        ("probe_id,A\ncg01,-3.2\ncg02,4.5\n", "does not hold betas"),
        ("probe_id,A\ncg01,3.2\ncg02,94.5\n", "does not hold betas"),
        ("probe_id;A Methylated;A Unmethylated\ncg01;1.234;560\n", "may separate thousands"),
        ('probe_id,A Methylated,A Unmethylated\ncg01,"1,234",560\n', "may separate thousands"),
        ("PK\x03\x04...", "corrupt archive"),
    ],
)
def test_invalid_table_raises_and_creates_no_store(text, expected_message, tmp_path):
    with pytest.raises(gpumeth.GpumethError, match=expected_message) as exc_info:
        import_text(text, tmp_path)
    assert "table.txt" in str(exc_info.value)
    assert not (tmp_path / "s").exists()


def test_import_keeps_nonstandard_first_probe_id(tmp_path):
    import_text(BETA_CSV.replace("cg01", "spike in"), tmp_path)
    assert_same_values(
        read_layer(tmp_path / "s", "beta_raw"), EXPECTED_BETAS.rename({"cg01": "spike in"})
    )


def test_import_keeps_probe_id_ending_in_sum(tmp_path):
    import_text(BETA_CSV + "checksum,0.5,0.5\n", tmp_path)
    assert "checksum" in read_layer(tmp_path / "s", "beta_raw").index


def test_import_rejects_truncated_gzip_table(tmp_path):
    rows = "".join(f"cg{number},0.{number}\n" for number in range(200_000))
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(f"probe_id,A\n{rows}".encode())[:-2000])
    with pytest.raises(gpumeth.GpumethError, match="truncated or corrupt gzip"):
        gpumeth.import_arrays(tmp_path / "t.csv.gz", store=tmp_path / "s")


def test_import_keeps_role_like_sample_suffixes(tmp_path):
    names = ["islet_alpha", "islet_beta", "control methylated", "control unmethylated", "liver"]
    result = import_text(f"id,{','.join(names)}\ncg1,0.1,0.2,0.3,0.4,0.5\n", tmp_path)
    assert result["status"].to_dict() == dict.fromkeys(names, "ok")


def test_import_fails_only_invalid_columns(tmp_path):
    result = import_text(
        "id,good,twice,twice,empty,percent\ncg1,0.1,0.2,0.3,,20\ncg2,0.5,0.2,0.3,NA,80\n", tmp_path
    )
    assert result["status"].to_dict() == dict.fromkeys(["twice", "empty", "percent"], "failed") | {
        "good": "ok"
    }
    assert read_layer(tmp_path / "s", "beta_raw")["good"].tolist() == pytest.approx([0.1, 0.5])


@pytest.mark.slow
def test_import_reads_multi_block_table(data_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(table_text, "_MAX_BLOCK_BYTES", 1000)
    path = data_directory / "matrices/GSE199057_colon_EPICv1/betas.csv.gz"
    gpumeth.import_arrays(path, store=tmp_path / "s")
    assert_same_values(read_layer(tmp_path / "s", "beta_raw"), read_table(path))


def test_import_assigns_p_values_to_preceding_sample(tmp_path):
    import_text(
        "ID_REF\tA\tDetection Pval\tB\tDetection Pval\n"
        "cg1\t0.1\t0\t0.2\t0.01\ncg2\t0.3\t0.5\t0.4\t0.009\n",
        tmp_path,
    )
    assert read_layer(tmp_path / "s", "flags").to_dict("list") == {"A": [0, 1], "B": [1, 0]}


def test_run_rejects_swapped_or_unpaired_signal_tables(study, cli, tmp_path):
    read_layer(study.normalized_store, "meth").add_suffix(" Methylated").to_csv(tmp_path / "a.csv")
    read_layer(study.normalized_store, "unmeth").add_suffix(" Unmethylated").to_csv(
        tmp_path / "b.csv"
    )
    store_arguments = ("--store", study.store, "--manifest", study.manifest)
    result = cli(
        "run", "--meth", tmp_path / "b.csv", "--unmeth", tmp_path / "a.csv", *store_arguments
    )
    assert result.code == 2 and "its column names state another role" in result.err
    assert "no unmethylated column" in cli("run", tmp_path / "a.csv", *store_arguments).err
    assert "go together" in cli("run", "--meth", tmp_path / "a.csv", *store_arguments).err


@pytest.mark.slow
def test_store_with_manifest_accepts_new_probes(study, tmp_path):
    meth, unmeth = (read_layer(study.normalized_store, name) for name in ("meth", "unmeth"))
    meth.iloc[:3000, :2].to_csv(tmp_path / "m.csv")
    unmeth.iloc[:3000, :2].to_csv(tmp_path / "u.csv")
    gpumeth.run(
        meth=tmp_path / "m.csv",
        unmeth=tmp_path / "u.csv",
        store=study.store,
        manifest=study.manifest,
    )
    gpumeth.export(study.store, tmp_path / "first.csv")
    first_export = read_table(tmp_path / "first.csv")
    assert first_export.shape == (3000, 2)
    read_layer(study.normalized_store, "beta_raw").iloc[:, [2]].to_csv(tmp_path / "b.csv")
    result = gpumeth.run([tmp_path / "b.csv", study.get_idat_path(3)], store=study.store)
    assert result["status"].to_dict() == {study.ids[2]: "ok", study.ids[3]: "ok"}
    assert gpumeth.samples(study.store).loc[study.ids[2], "beta_status"] == "skipped"
    assert_same_values(read_layer(study.store), first_export)
    assert_same_values(read_layer(study.store), read_layer(study.normalized_store).iloc[:, [3]])
    assert_same_values(
        read_layer(study.store, "beta_raw"),
        read_layer(study.normalized_store, "beta_raw").iloc[:, 2:4],
    )


def test_store_without_manifest_rejects_new_probes(tmp_path):
    import_text(BETA_CSV, tmp_path)
    with pytest.raises(gpumeth.GpumethError, match="adds 1: cg77"):
        import_text("probe_id,C\ncg01,0.5\ncg77,0.5\n", tmp_path)
    result = import_text("probe_id,A,C\ncg02,0.9,0.5\n", tmp_path)
    assert list(result.sort_index()["status"]) == ["failed", "ok"]
    assert_same_values(
        read_layer(tmp_path / "s", "beta_raw"),
        EXPECTED_BETAS.assign(C=[np.nan, 0.5, np.nan, np.nan]),
    )


def test_run_skips_normalization_of_betas_and_warns(cli, tmp_path):
    (tmp_path / "b.csv").write_text(BETA_CSV)
    result = cli("run", tmp_path / "b.csv", "--store", tmp_path / "s")
    assert result.code == 0 and "not normalized" in result.err
    assert "layer beta_raw" in cli("export", tmp_path / "s", "--out", tmp_path / "out.csv").err
    normalize_result = cli("normalize", tmp_path / "s")
    assert normalize_result.code == 2 and "--method bmiq" in normalize_result.err


def test_export_selects_or_averages_replicate_probes(tmp_path):
    text = "id,A,B\ncg00002033_TC11,0.2,\ncg5_BC21,1,1\ncg00002033_TC110,0.4,0.9\nch.1_2,0,0\n"
    import_text(text, tmp_path)
    gpumeth.export(
        tmp_path / "s", tmp_path / "o.csv", probes=["cg00002033", "cg00002033_TC110", "ch.1"]
    )
    expected = pd.DataFrame({"A": [0.3, 0.4], "B": [0.9, 0.9]}, ["cg00002033", "cg00002033_TC110"])
    pd.testing.assert_frame_equal(read_table(tmp_path / "o.csv"), expected, check_names=False)
    with pytest.raises(gpumeth.GpumethError, match="restore the suffixes"):
        import_text(re.sub(r"_TC\d+", "", text), tmp_path)
