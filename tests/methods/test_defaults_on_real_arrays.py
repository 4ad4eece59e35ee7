"""The accuracy that the defaults must reach on real arrays; see `make bench ARGS=real`."""

import numpy as np
import pandas as pd
import pytest

import gpumeth
from bench.real import measures
from bench.real.arrays import (
    ARRAY_SETS,
    REPLICATE_SETS,
    RealArrays,
    find_autosomal_cpgs,
    has_code,
    read_samples,
    select_signals,
)
from bench.real.detection import compare_detection_rules, infer_switched_probes
from bench.real.tables import measure_mask_effect
from gpumeth.io.manifest.model import ProbeCode
from support import read_table

pytestmark = pytest.mark.slow

LOW_QUALITY_ARRAYS = ["GSM2905400", "GSM8772491", "204529320035_R06C01"]


@pytest.fixture(scope="module")
def real_arrays(data_directory, tmp_path_factory):
    return RealArrays(tmp_path_factory.mktemp("real"))


@pytest.mark.parametrize("detection", ["total", "poobah"])
@pytest.mark.parametrize("version", REPLICATE_SETS)
def test_default_noise_from_signals_is_below_noob_bmiq(version, detection, real_arrays):
    replicates = real_arrays.load_replicates(REPLICATE_SETS[version])
    masked = gpumeth.normalize(replicates, method="raw", detection=detection)["beta"].to_pandas()
    is_compared = measures.find_reliable_probes(replicates) & masked.notna().all(axis=1)

    def measure_replicate_noise(source, **options):
        return measures.measure_noise(measures.compute_betas(source, **options)[is_compared])

    actual = measure_replicate_noise(select_signals(replicates))
    for method in ("noob+bmiq", "noob+dasen") if version == "v1" else ("noob+bmiq",):
        baseline = measure_replicate_noise(replicates, method=method)
        assert actual["beta"] <= baseline["beta"] and actual["M"] <= baseline["M"], method


def test_default_preserves_tissue_differences(real_arrays):
    tissues = real_arrays.load_tissues()
    actual, raw = (
        measures.count_tissue_hits(tissues, measures.compute_betas(tissues, method=method))
        for method in ("gmqn+bmiq", "raw")
    )
    assert actual >= raw > 15_000


def test_default_preserves_tumour_effects(real_arrays):
    actual, noob = (
        measures.measure_tumour_effects(real_arrays.load_dataset("450K thinned"), method=method)
        for method in ("gmqn+bmiq", "noob")
    )
    assert actual["beta"] >= noob["beta"] and actual["M"] >= noob["M"]


def test_default_preserves_titration(real_arrays, device):
    titration = real_arrays.load_dataset("27K titration")
    for source in (titration, select_signals(titration)):
        result = gpumeth.normalize(source, device=device)
        medians, rms = measures.measure_titration(result["beta"].to_pandas())
        assert set(result["beta_map"].to_numpy()) == {"affine-uniform"}
        assert (medians["min"].to_numpy()[1:] > medians["max"].to_numpy()[:-1]).all()
        assert rms <= 0.055 and result["beta"].isnull().mean() < 0.03


def test_default_orders_mixtures_of_both_probe_types(real_arrays):
    """Standards from 0% to 100%, mixed from a real array's unmethylated and methylated probes."""
    array, rng = real_arrays.load_dataset("450K").isel(sample=0), np.random.default_rng(1)
    signals, beta = np.stack([array["meth"], array["unmeth"]]), array["beta"].to_numpy()
    codes, extremes = array["probe_code"].to_numpy()[::10], np.zeros((2, 2, len(beta[::10])))
    for code in np.unique(codes[(codes & ProbeCode.GENOTYPE) == 0]):
        for extreme, is_extreme in zip(extremes, (beta < 0.12, beta > 0.8), strict=True):
            pool = np.flatnonzero(is_extreme & (array["probe_code"].to_numpy() == code))
            extreme[:, codes == code] = signals[:, rng.choice(pool, (codes == code).sum())]
    fractions = np.array([0, 0.02, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 1])
    mixed = np.rint(extremes[0, ..., None] * (1 - fractions) + extremes[1, ..., None] * fractions)
    dimensions, ids = ("probe", "sample"), array.indexes["probe"][::10]
    source = select_signals(array.isel(probe=slice(None, None, 10))).assign(
        meth=(dimensions, mixed[0]), unmeth=(dimensions, mixed[1])
    )
    result = gpumeth.normalize(source)
    assert set(result["beta_map"].to_numpy()) == {"affine-uniform"} and len(ids) > 40_000
    for code in (ProbeCode.TYPE_I, ProbeCode.TYPE_II):
        medians = np.nanmedian(result["beta"].to_numpy()[(codes & code) > 0], axis=0)
        assert (np.diff(medians) > 0).all()
        np.testing.assert_allclose(medians, fractions, atol=0.17)


@pytest.mark.parametrize("name", ["450K thinned", "EPIC v1 thinned", "mouse", "Mammal40"])
def test_default_fits_tumours_ffpe_and_other_species(name, real_arrays):
    assert set(real_arrays.load_dataset(name)["beta_map"].to_numpy()) == {"affine"}


@pytest.mark.parametrize(
    ("name", "method"),
    [("450K", "gmqn+bmiq"), ("mouse", "gmqn+bmiq"), ("mouse", "noob"), ("mouse", "enmix")],
)
def test_red_gain_reduction_preserves_type2_betas(name, method, real_arrays):
    assert measures.measure_dye_shift(real_arrays.load_dataset(name), method="raw").item() > 0.08
    assert (
        abs(measures.measure_dye_shift(real_arrays.load_dataset(name), method=method).item())
        < 0.003
    )


def test_mouse_noob_matches_sesame(real_arrays, data_directory):
    path = data_directory / "real/expected/204879580038_R06C02_sesame.csv.gz"
    expected = read_table(path).iloc[:, -1]
    mouse = real_arrays.load_dataset("mouse")
    actual = measures.compute_betas(mouse, method="noob").iloc[:, 0]
    differences = (actual[has_code(mouse, ProbeCode.TYPE_II)] - expected).dropna()
    assert len(differences) > 5000 and differences.abs().median() < 0.03


@pytest.mark.parametrize("name", ["450K", "EPIC v2 thinned", "mouse", "27K titration"])
def test_idat_and_signal_table_betas_match(name, real_arrays):
    dataset = real_arrays.load_dataset(name)
    from_table = gpumeth.normalize(select_signals(dataset))["beta"]
    is_switched = (dataset["flags"] & 4) > 0
    assert abs(from_table - dataset["beta"]).where(~is_switched).max() == 0
    assert (from_table.isnull() != dataset["beta"].isnull()).mean() < 0.03


@pytest.mark.parametrize("version", REPLICATE_SETS)
def test_default_detection_masks_discordant_values(version, real_arrays):
    rules = compare_detection_rules(real_arrays.load_replicates(REPLICATE_SETS[version]))
    poobah = rules.loc["pOOBAH"]
    for _, default in rules.filter(like="default", axis=0).iterrows():
        assert default["masked"] < 0.5 * poobah["masked"]
        assert default["RMS error, masked"] > 1.6 * default["RMS error, kept"]
        assert default["RMS error, masked"] >= poobah["RMS error, masked"]
        assert default["chrY masked"] > 0.9 * poobah["chrY masked"]


@pytest.mark.parametrize("name", ARRAY_SETS)
def test_run_fails_only_low_quality_arrays(name, real_arrays):
    dataset = real_arrays.load_dataset(name)
    is_good = ~dataset.indexes["sample"].isin(LOW_QUALITY_ARRAYS)
    assert ((dataset["qc_status"] == "ok") == is_good).all()
    recorded_sex = read_samples()["sex"].reindex(dataset.indexes["sample"]).dropna()
    assert dataset["qc_sex"].to_pandas()[recorded_sex.index].tolist() == recorded_sex.tolist()
    masked_fraction = dataset["beta"][find_autosomal_cpgs(dataset), is_good].isnull().mean("probe")
    assert masked_fraction.max() < (0.2 if name == "Mammal40" else 0.1)


def test_mammal_dye_ratio_uses_type1_probes(real_arrays):
    shifts = measures.measure_dye_shift(real_arrays.load_dataset("Mammal40"), method="noob")
    assert shifts.abs().max() < 0.01


def test_detection_matches_formula(real_arrays):
    dataset = real_arrays.load_dataset("EPIC v1 thinned")
    is_type1, is_red = has_code(dataset, ProbeCode.TYPE_I), has_code(dataset, ProbeCode.RED)
    out_of_band = np.stack([dataset["oob_meth"], dataset["oob_unmeth"]])
    green, red = (
        np.nanquantile(out_of_band[:, rows[is_type1]], 0.7, axis=(0, 1))
        for rows in (is_red, has_code(dataset, ProbeCode.GREEN))
    )
    red_count = np.where(is_type1, 2 * is_red, 1)[:, None]
    margin = (dataset["meth"] + dataset["unmeth"]).to_numpy() - red_count * red
    margin -= (2 - red_count) * green
    flags = dataset["flags"].to_numpy()
    is_decided = (np.abs(margin) > 5) & ((flags & 4) == 0)
    np.testing.assert_array_equal(((flags & 1) > 0)[is_decided], (margin < 0)[is_decided])


@pytest.mark.parametrize("name", ["450K", "Mammal40"])
def test_switched_probes_match_sesame_inference(name, real_arrays):
    dataset = real_arrays.load_dataset(name)
    expected = infer_switched_probes(dataset)
    actual = (dataset["flags"].to_numpy()[has_code(dataset, ProbeCode.TYPE_I)] & 4) > 0
    assert expected.sum() > 50 and (actual != expected).sum() <= 0.02 * expected.sum()


@pytest.mark.parametrize("name", ["27K", "27K titration", "450K thinned", "EPIC v1 thinned"])
def test_clock_ages_do_not_depend_on_mask(name, real_arrays):
    assert real_arrays.load_dataset(name)["beta"].isnull().mean() > 0.005
    assert (measure_mask_effect(real_arrays, name) < 0.001).all()


def test_cell_fractions_do_not_depend_on_mask(real_arrays, data_directory):
    panel = data_directory / "references/IDOL_blood_HM450.csv.gz"
    options = {"panel": panel, "max_rmse": 1}
    masked = gpumeth.cells(real_arrays.get_store("450K thinned"), include_failed=True, **options)
    unmasked = gpumeth.cells(
        measures.compute_betas(real_arrays.load_dataset("450K thinned")), **options
    )
    pd.testing.assert_frame_equal(masked, unmasked, atol=1e-4)


def test_cells_reports_poor_fit_for_other_tissues(real_arrays, data_directory):
    panel = data_directory / "references/IDOL_blood_HM450.csv.gz"
    table = gpumeth.cells(real_arrays.get_store("450K thinned"), panel=panel)
    is_colon = table.index.str.startswith("5723")
    assert is_colon.sum() == 6 and table.iloc[is_colon, :6].isna().all(axis=None)
    assert table["reason"][is_colon].str.startswith("the panel does not fit it (rmse 0.2").all()
    assert (table["reason"][~is_colon] == "").all()
    cell_line = gpumeth.cells(real_arrays.get_store("EPIC v1")).iloc[0]
    assert cell_line["reason"].startswith("the panel fits it poorly") and cell_line["Bcell"] > 0.5
