"""Detection of recorded sex by column name, and the report when none was compared."""

import numpy as np
import pandas as pd
import pytest

import gpumeth
from gpumeth import GpumethError
from gpumeth.methods.batch_correction.protection import read_recorded_sex
from gpumeth.methods.quality_control.sex import get_recorded_sex
from gpumeth.store.phenotype_edits import set_phenotypes
from gpumeth.store.recorded_sex import is_sex_column
from gpumeth.store.writer import open_writer
from support import read_table


@pytest.mark.parametrize(
    "name",
    [
        *("sex", "SEX", "Gender", "gender:ch1", "Characteristics[sex]", "Factor Value[sex]"),
        *("Sex (M/F)", "Female", "is_male", "isFemale", "ismale", "sex_geo", "PatientSex"),
        *("sex at birth", "self-reported gender", "Geschlecht", "infant sex", "Sex (1=M, 2=F)"),
    ],
)
def test_is_sex_column_accepts(name):
    assert is_sex_column(name)


@pytest.mark.parametrize(
    "name",
    [
        *("predicted_sex", "predictedSex", "predsex", "qc_sex", "sheet_qc_sex", "sex_mismatch"),
        *("inferred gender", "twin_sex", "sex hormone", "Essex", "male_pattern_baldness", "m"),
    ],
)
def test_is_sex_column_rejects(name):
    assert not is_sex_column(name)


@pytest.mark.parametrize(
    ("columns", "predicted", "expected"),
    [
        ({"Gender": list("FFFFM")}, "FFFFF", "FFFFM"),
        ({"sex": [" Male", "sex: female", "unknown", "XX"]}, "FFFF", "MF-F"),
        ({"Female": [1.0, 0.0, np.nan]}, "MMM", "FM-"),
        ({"is_male": [True, False]}, "FF", "MF"),
        ({"male": ["yes", "No", "NA"]}, "FFF", "MF-"),
        ({"sex": list("11112")}, "MMMMF", "MMMMF"),
        ({"sex": list("11112")}, "FFFMM", "FFFFM"),
        ({"sex": list("1122")}, "FMFM", "----"),
        ({"sex": [1.0, 2.0, 0.0, -9.0]}, "MFFM", "MF--"),
        ({"sex (male=0)": [0.0, 1.0]}, "MF", "MF"),
        ({"Sex": ["F", "", ""], "gender:ch1": ["M", "M", ""]}, "FFF", "FM-"),
        ({"fetal sex": list("FMFM")}, "FFFF", "----"),  # the mothers' blood
        ({"fetal sex": list("FMFM")}, "FMFF", "FMFM"),
        ({"predicted_sex": list("FM")}, "FM", "--"),
    ],
)
def test_recorded_sex_parses_words_indicators_and_codes(columns, predicted, expected):
    actual = get_recorded_sex(pd.DataFrame(columns), np.array(list(predicted), object))
    assert "".join(sex or "-" for sex in actual) == expected


def test_batch_protection_reads_first_usable_column():
    samples = pd.DataFrame({"sex": ["", "", ""], "Female": [1.0, 0.0, np.nan]})
    np.testing.assert_array_equal(read_recorded_sex(samples), [0, 1, np.nan])


@pytest.mark.slow
@pytest.mark.parametrize("sheet_name", ["plain", "female", "geoquery", "sdrf"])
def test_qc_detects_sex_mismatch_for_each_column_name(sheet_name, data_directory, tmp_path):
    sheet_path = data_directory.parent / f"cases/sex-column-not-compared/{sheet_name}.csv"
    betas_path = data_directory / "matrices/melon_HM450/betas.csv.gz"
    gpumeth.import_arrays(betas_path, store=tmp_path / "s", samples=sheet_path)
    table = gpumeth.qc(tmp_path / "s")
    failures = table["reasons"][~table["passed"]].to_dict()
    assert failures == {"6057825008_R01C01": "sex is recorded as F but looks M"}
    assert not table["not_checked"].str.contains("sex").any()


def test_qc_checks_geo_sex_keys_and_reports_unchecked(study, cli, tmp_path):
    sex = read_table(study.sheet)["sex"]
    gpumeth.import_arrays(study.idats, store=study.store, manifest=study.manifest)
    matching_id, mismatched_id = study.ids[:2]
    opposite_sex = {"F": "male", "M": "female"}[sex[mismatched_id]]
    phenotypes = {
        matching_id: {"SEX": sex[matching_id]},
        mismatched_id: {"patient gender": opposite_sex},
    }
    with open_writer(study.store) as writer:
        set_phenotypes(writer, phenotypes)
        writer.commit()
    result = cli("qc", study.store, "--out", tmp_path / "qc.csv")
    assert "13 of 14 samples passed" in result.out
    assert "not checked: profile (14), sex (12)\n" in result.out
    assert "in 12 samples: sex (no recorded sex was found to compare)" in result.err
    table = read_table(tmp_path / "qc.csv")
    checked_ids = table.index[~table["not_checked"].str.contains("sex")]
    assert list(checked_ids) == [matching_id, mismatched_id]


def test_import_of_changed_sex_column_invalidates_qc(study, tmp_path):
    gpumeth.qc(study.normalized_store)
    sheet = pd.DataFrame({"sample_id": study.ids[:1], "is_male": ["yes"]})
    gpumeth.import_arrays(study.idats, store=study.normalized_store, samples=sheet)
    with pytest.raises(GpumethError, match=f"is stale.*{study.ids[0]}"):
        gpumeth.export(study.normalized_store, tmp_path / "betas.csv")
