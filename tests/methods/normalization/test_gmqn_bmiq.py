"""GMQN, BMIQ and detection against the R packages' output and real arrays."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import gpumeth
from gpumeth.engine.devices import Device
from gpumeth.io.manifest.cache import load_manifest
from gpumeth.io.manifest.model import ProbeCode
from gpumeth.methods.normalization import gmqn
from gpumeth.methods.normalization.probe_groups import build_probe_design
from gpumeth.methods.normalization.reference import BUILT_IN_REFERENCE
from gpumeth.simulation.scoring import compute_slide_shift
from support import assert_same_values, read_layer, read_table

R_PARAMETER_NAMES = {
    "dim_weight": "weight1",
    "dim_mean": "mean1",
    "dim_sd": "sd1",
    "bright_mean": "mean2",
    "bright_sd": "sd2",
}


def read_signal_tables(data_directory, name):
    directory = data_directory / "matrices" / f"{name}_HM450"
    return tuple(
        read_table(directory / f"{stem}.csv.gz") for stem in ("methylated", "unmethylated")
    )


def compute_abs_differences(actual, expected):
    differences = (actual.loc[expected.index, expected.columns] - expected).abs().to_numpy()
    return differences[~np.isnan(differences)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["funtoonorm", "melon"])
def test_published_map_matches_r_gmqn(
    name, data_directory, expected_directory, hm450_manifest, device
):
    options = {"method": "gmqn", "map": "published", "manifest": hm450_manifest, "device": device}
    result = gpumeth.normalize(read_signal_tables(data_directory, name), **options)
    mixtures = read_table(expected_directory / f"gmqn/{name}_mixtures.csv.gz")
    for colour, fits in mixtures.query("fit == 'converged'").groupby("channel"):
        for parameter_name, r_name in R_PARAMETER_NAMES.items():
            fitted = result[f"beta_{colour}_{parameter_name}"].to_pandas()[fits.index]
            np.testing.assert_allclose(fitted, fits[r_name], rtol=1e-4)
    beta = result["beta"].to_pandas()
    expected = read_table(expected_directory / f"gmqn/{name}_converged_beta.csv.gz")
    assert np.quantile(compute_abs_differences(beta, expected), 0.999) <= 1e-3
    is_masked = beta.loc[expected.index, expected.columns].isna()
    assert (is_masked != expected.isna()).to_numpy().mean() <= 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["funtoonorm", "melon"])
def test_published_signals_match_r_gmqn(name, data_directory, expected_directory, hm450_manifest):
    tables, manifest = read_signal_tables(data_directory, name), load_manifest(hm450_manifest)
    codes = manifest.codes[manifest.find_probe_indices(tables[0].index)]
    design = build_probe_design(codes, Device())
    mapped = gmqn.apply_published_map(
        *(np.ascontiguousarray(t.T, np.float32) for t in tables), design, BUILT_IN_REFERENCE
    )
    for letter, values in (("M", mapped.meth), ("U", mapped.unmeth)):
        actual = pd.DataFrame(values.T, tables[0].index, tables[0].columns)
        expected_signals = read_table(expected_directory / f"gmqn/{name}_converged_{letter}.csv.gz")
        assert np.quantile(compute_abs_differences(actual, expected_signals), 0.999) <= 1


@pytest.mark.slow
def test_run_command_on_signal_tables_matches_r(
    data_directory, expected_directory, hm450_manifest, cli, tmp_path
):
    directory = data_directory / "matrices/funtoonorm_HM450"
    store, output_path = tmp_path / "s", tmp_path / "b.csv"
    meth, unmeth = directory / "methylated.csv.gz", directory / "unmethylated.csv.gz"
    options = "--store", store, "--manifest", hm450_manifest, "--map", "published"
    assert cli("run", "--meth", meth, "--unmeth", unmeth, *options).code == 0
    assert cli("export", store, "--out", output_path).code == 0
    beta = read_table(output_path)
    assert beta.shape == (20_000, 70)
    expected = read_table(expected_directory / "gmqn/funtoonorm_converged_bmiq_beta.csv.gz")
    differences = compute_abs_differences(beta, expected)
    assert differences.mean() <= 0.004 and np.quantile(differences, 0.99) <= 0.015
    mask = read_table(expected_directory / "gmqn/funtoonorm_converged_mask.csv.gz")
    assert (beta.loc[mask.index, mask.columns].isna() != mask).to_numpy().mean() <= 1e-4
    # Without out-of-band signals, --detection poobah is the package's rule too.
    gpumeth.normalize(store, method="raw", detection="poobah", out="masked")
    is_masked = read_layer(store, "masked").loc[mask.index, mask.columns].isna()
    assert (is_masked != mask).to_numpy().mean() <= 1e-4
    assert set(gpumeth.samples(store)["detection_rule"]) == {"low-signal total"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mean_tolerance", "p99_tolerance"),
    [
        ("funtoonorm_watermelon", 0.006, 0.03),
        ("funtoonorm_gmqn_variant", 0.006, 0.05),
        ("GSE69852_watermelon", 0.005, 0.015),
        ("GSE69852_gmqn_variant", 0.005, 0.015),
    ],
)
def test_bmiq_matches_r_packages(
    name, mean_tolerance, p99_tolerance, data_directory, expected_directory, hm450_manifest, device
):
    if name.startswith("GSE"):
        raw = read_table(data_directory / "matrices/GSE69852_HM450_fullsize_betas.csv.gz")
    else:
        meth, unmeth = read_signal_tables(data_directory, "funtoonorm")
        raw = meth / (meth + unmeth + 100)
    result = gpumeth.normalize(raw, method="bmiq", manifest=hm450_manifest, device=device)
    beta, expected = (
        result["beta"].to_pandas(),
        read_table(expected_directory / f"bmiq/{name}.csv.gz"),
    )
    differences = compute_abs_differences(beta, expected)
    assert differences.mean() <= mean_tolerance and np.quantile(differences, 0.99) <= p99_tolerance
    is_type1 = load_manifest(hm450_manifest).probes.loc[raw.index, "probe_design"] == "I"
    assert_same_values(beta, raw[is_type1])
    order = raw[~is_type1].iloc[:, 0].dropna().sort_values().index
    assert beta.loc[order].iloc[:, 0].is_monotonic_increasing


def simulate_mixture_signals(seed, weight, low_mean, high_mean, gamma_shape):
    rng = np.random.default_rng(seed)
    low, high = (rng.gamma(gamma_shape, mean / gamma_shape, 4000) for mean in (low_mean, high_mean))
    return np.where(rng.random(4000) < weight, low, high).round().astype(np.float32)[None]


TYPE1_PROBE_CODES = np.repeat([ProbeCode.GREEN, ProbeCode.RED], 2000) | ProbeCode.TYPE_I


@given(
    st.integers(0, 1000),
    st.floats(0.2, 0.6),
    st.floats(100, 3000),
    st.floats(5000, 15_000),
    st.floats(2, 12),
    st.sampled_from([np.nan, 80.0]),
)
def test_monotone_map_preserves_order(seed, weight, low_mean, high_mean, gamma_shape, out_of_band):
    meth, unmeth = (
        simulate_mixture_signals(seed + k, weight, low_mean, high_mean, gamma_shape) for k in (0, 1)
    )
    background = np.full((1, 2, 2), out_of_band)
    design = build_probe_design(TYPE1_PROBE_CODES, Device())
    mapped = gmqn.apply_monotone_map(meth, unmeth, background, design, BUILT_IN_REFERENCE)
    for colour, fit in ((slice(2000), mapped.green.fit), (slice(2000, None), mapped.red.fit)):
        before = np.hstack([meth[0, colour], unmeth[0, colour]])
        after = np.hstack([mapped.meth[0, colour], mapped.unmeth[0, colour]])[np.argsort(before)]
        assert np.isfinite(fit).all() and (np.diff(after) >= 0).all() and after[0] >= 1


def test_monotone_map_matches_mixture_quantiles():
    meth, unmeth = (simulate_mixture_signals(seed, 0.35, 500, 9000, 4) for seed in (1, 2))
    design = build_probe_design(TYPE1_PROBE_CODES, Device())
    background = np.full((1, 2, 2), np.nan)
    mapped = gmqn.apply_monotone_map(meth, unmeth, background, design, BUILT_IN_REFERENCE)
    weight, *fit = mapped.red.fit[0]

    def compute_mixture_cdf(x, m1, s1, m2, s2):
        return weight * stats.norm.cdf(x, m1, s1) + (1 - weight) * stats.norm.cdf(x, m2, s2)

    targets = np.arange(1, 60_000, 0.25)
    expected = np.interp(
        compute_mixture_cdf(meth[0, 2000:], *fit),
        compute_mixture_cdf(targets, 519.537, 380.9977, 8662.520, 5064.9526),
        targets,
    )
    np.testing.assert_allclose(mapped.meth[0, 2000:], expected, atol=0.5)


@pytest.mark.slow
def test_monotone_map_preserves_titration(data_directory, hm27_manifest, device, tmp_path):
    directory, store = data_directory / "idat/HM27_titration", tmp_path / "s"
    options = {
        "manifest": hm27_manifest,
        "map": "monotone",
        "detection": "poobah",
        "device": device,
    }
    gpumeth.run(directory, store=store, samples=directory / "samples.csv", **options)
    beta, table = read_layer(store), gpumeth.samples(store)
    assert (table["beta_map"] == "line").all()
    assert beta.isna().mean().max() <= 0.15
    for _, pair in table[table["SssI"].duplicated(keep=False)].groupby("SssI"):
        assert np.sqrt(((beta[pair.index[0]] - beta[pair.index[1]]) ** 2).mean()) <= 0.055
    medians = beta.median().groupby(table["SssI"]).agg(["min", "max"])
    assert (medians["min"].to_numpy()[1:] > medians["max"].to_numpy()[:-1]).all()

    # Without out-of-band signals, the linear fallback only scales, and no value is masked.
    signals = read_layer(store, "meth"), read_layer(store, "unmeth")
    in_band_result = gpumeth.normalize(signals, **options)
    assert set(in_band_result["beta_map"].to_numpy()) == {"scale"}
    np.testing.assert_allclose(in_band_result["beta"], read_layer(store, "beta_raw"), atol=1e-4)


@pytest.mark.slow
def test_poobah_matches_out_of_band_ecdf(data_directory, hm27_manifest, tmp_path):
    options = {"manifest": hm27_manifest, "map": "monotone", "detection": "poobah"}
    gpumeth.run(data_directory / "idat/HM27", store=tmp_path / "s", **options)
    arrays = gpumeth.open(tmp_path / "s")
    assert set(arrays["beta_map"].to_numpy()) == {"monotone"}
    for sample in arrays["sample"]:
        sample_data = arrays.sel(sample=sample)
        for colour in ("Grn", "Red"):
            is_in_channel = (sample_data["probe_channel"] == colour).to_numpy()
            out_of_band = [sample_data[name][~is_in_channel] for name in ("oob_meth", "oob_unmeth")]
            signals = np.maximum(sample_data["meth"], sample_data["unmeth"])[is_in_channel]
            p = stats.ecdf(np.hstack(out_of_band)).sf.evaluate(signals)
            is_masked = sample_data["beta"][is_in_channel].isnull()
            np.testing.assert_array_equal(is_masked, p >= 0.05 - 1e-12)


@pytest.mark.slow
def test_imported_detection_p_mask_is_optional(data_directory, hm450_manifest, tmp_path):
    """Masks are stored separately from values, counted, and optional."""
    directory, store = data_directory / "matrices/melon_HM450", tmp_path / "s"
    gpumeth.run(
        directory, detection_p=directory / "pvals.csv.gz", store=store, manifest=hm450_manifest
    )
    is_undetected = read_table(directory / "pvals.csv.gz") >= 0.01
    assert is_undetected.to_numpy().any()
    assert_same_values(read_layer(store).isna(), is_undetected)
    assert gpumeth.info(store)["values"]["probes_undetected"] == is_undetected.to_numpy().sum()
    gpumeth.normalize(store, mask=False, out="unmasked")
    unmasked = read_layer(store, "unmasked").loc[is_undetected.index]
    assert unmasked.notna().to_numpy().all()
    assert_same_values(read_layer(store), unmasked.mask(is_undetected))
    for mask, expected_missing in (((), is_undetected & False), ("detection", is_undetected)):
        gpumeth.export(store, tmp_path / "raw.csv", layer="beta_raw", mask=mask)
        assert_same_values(read_table(tmp_path / "raw.csv").isna(), expected_missing)


@pytest.mark.slow
def test_run_is_invariant_to_order_and_unannotated_probes(
    data_directory, hm450_manifest, tmp_path, caplog
):
    meth, unmeth = read_signal_tables(data_directory, "melon")
    design = read_table(data_directory / "matrices/melon_HM450/probes.csv.gz").convert_dtypes()
    dropped_probes = design.sample(100, random_state=1).index
    design.drop(dropped_probes).to_csv(tmp_path / "short.csv")
    meth.sample(frac=1, random_state=2).to_csv(tmp_path / "m.csv")
    unmeth.sample(frac=1, random_state=3).iloc[:, ::-1].to_csv(tmp_path / "u.csv")
    tables = {"meth": tmp_path / "m.csv", "unmeth": tmp_path / "u.csv"}
    gpumeth.run(store=tmp_path / "s", manifest=tmp_path / "short.csv", **tables)
    assert "100 probes not in short.csv" in caplog.text
    signals = meth.drop(dropped_probes), unmeth.drop(dropped_probes)
    expected = gpumeth.normalize(signals, manifest=hm450_manifest)["beta"]
    actual = read_layer(tmp_path / "s").reindex_like(expected.to_pandas())
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert gpumeth.info(tmp_path / "s")["manifest"]["file"] == "short.csv"


@pytest.mark.slow
def test_bmiq_reports_and_isolates_failed_samples(data_directory, hm450_manifest, cli, tmp_path):
    raw = read_table(data_directory / "matrices/GSE69852_HM450_fullsize_betas.csv.gz").iloc[::5]
    baseline = gpumeth.normalize(raw, method="bmiq", manifest=hm450_manifest)["beta"].to_pandas()
    constant_id, low_beta_id, *valid_ids = raw.columns
    invalid_columns = {constant_id: 0.5, low_beta_id: raw[low_beta_id] * 0.19}
    raw.assign(**invalid_columns).to_csv(tmp_path / "b.csv")
    assert cli("import", tmp_path / "b.csv", "--store", tmp_path / "s").code == 0
    result = cli("normalize", tmp_path / "s", "--method", "bmiq", "--manifest", hm450_manifest)
    assert result.code == 3
    assert f"{constant_id}: BMIQ failed" in result.err
    assert f"{low_beta_id}: BMIQ failed" in result.err
    assert read_layer(tmp_path / "s")[[constant_id, low_beta_id]].isna().to_numpy().all()
    assert_same_values(read_layer(tmp_path / "s"), baseline[valid_ids])


def test_gmqn_reports_and_isolates_failed_samples(data_directory, hm450_manifest, device):
    meth, unmeth = (table.astype(float) for table in read_signal_tables(data_directory, "melon"))
    baseline = gpumeth.normalize((meth, unmeth), manifest=hm450_manifest, device=device)
    meth.iloc[:, 0] = unmeth.iloc[:, 0] = 500
    meth.iloc[10:, 1] = unmeth.iloc[10:, 1] = np.nan
    result = gpumeth.normalize((meth, unmeth), manifest=hm450_manifest, device=device)
    assert "could not fit two components" in result["beta_reason"][0].item()
    assert "or more type I signals" in result["beta_reason"][1].item()
    assert result["beta"][:, :2].isnull().all()
    assert_same_values(result["beta"].to_pandas(), baseline["beta"].to_pandas().iloc[:, 2:])


def test_fit_reference_matches_r_and_medians(
    data_directory, expected_directory, hm450_manifest, device, tmp_path
):
    meth, unmeth = read_signal_tables(data_directory, "funtoonorm")
    mean_reference = gpumeth.fit_reference(
        (meth, unmeth), statistic="mean", manifest=hm450_manifest, device=device
    )
    r_reference = read_table(expected_directory / "gmqn/funtoonorm_reference.csv")
    for colour, row in r_reference.query("fit == 'converged'").iterrows():
        for name, value in vars(getattr(mean_reference, colour)).items():
            assert value == pytest.approx(row[R_PARAMETER_NAMES[name]], rel=1e-4)
    meth = meth.mask(np.random.default_rng(0).random(meth.shape) < 0.1)
    streamed_reference = gpumeth.fit_reference(
        (meth, unmeth), manifest=hm450_manifest, memory="1MB", device=device
    )
    median_reference = gpumeth.fit_reference(
        (meth.median(axis=1), unmeth.median(axis=1)), manifest=hm450_manifest
    )
    assert vars(streamed_reference.green) == pytest.approx(vars(median_reference.green))


def test_normalize_to_self_reference_is_identity(study, cli, tmp_path):
    reference_path, where = tmp_path / "reference.json", f"sample_id == '{study.ids[0]}'"
    store = study.normalized_store
    assert cli("reference", "fit", store, "--out", reference_path, "--where", where).code == 0
    fitted_on = json.loads(reference_path.read_text())["fitted_on"]
    assert fitted_on == {"samples": 1, "statistic": "median"}
    options = "--method", "gmqn", "--map", "monotone", "--reference", reference_path, "--no-mask"
    assert cli("normalize", store, *options, "--overwrite").code == 0
    differences = (read_layer(store) - read_layer(store, "beta_raw")).abs().max()
    assert differences.iloc[0] < 1e-4 and differences.iloc[-1] > 0.01


@pytest.mark.slow
def test_gmqn_removes_simulated_slide_effect(tmp_path):
    slides = gpumeth.simulate(samples=96, probes=20_000, store=tmp_path / "s")["Sentrix_ID"]
    gpumeth.normalize(tmp_path / "s")
    arrays = gpumeth.open(tmp_path / "s")
    for design in ("I", "II"):
        subset = arrays.sel(probe=arrays["probe_design"] == design)
        raw = subset["beta_raw"].where(subset["beta"].notnull())
        raw_shift = compute_slide_shift(raw.to_pandas(), slides)
        assert compute_slide_shift(subset["beta"].to_pandas(), slides) < 0.65 * raw_shift
    errors = abs(arrays[["beta_raw", "beta"]] - arrays["probe_true_beta"]).mean()
    assert errors["beta"] < errors["beta_raw"]


@pytest.mark.slow
def test_single_array_betas_match_cohort_run(study):
    gpumeth.run(study.get_idat_path(5), store=study.store, manifest=study.manifest)
    assert_same_values(read_layer(study.normalized_store), read_layer(study.store))
    single_result = gpumeth.normalize(gpumeth.open(study.normalized_store).isel(sample=[9]))
    assert_same_values(read_layer(study.normalized_store), single_result["beta"].to_pandas())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (("--method", "sesame"), "Choose from: raw, illumina"),
        (("--map", "linear"), "Choose from: affine, monotone, published"),
        (("--detection", "negative"), "Choose from: total, poobah"),
        (("--map", "published", "--detection", "total"), "its own detection rule"),
        (("--method", "bmiq", "--map", "published"), "must include gmqn"),
        (("--out", "meth"), "taken by other data"),
        (("--out", "age"), "taken by other data or a column"),
        (("--out", "betas.csv"), "cannot name a layer"),
        (("--reference", __file__), "not a GMQN reference"),
    ],
)
def test_normalize_rejects_invalid_options(options, expected_message, study, cli):
    before = gpumeth.info(study.normalized_store)
    result = cli("normalize", study.normalized_store, *options)
    assert result.code == 2 and expected_message in result.err
    assert gpumeth.info(study.normalized_store) == before


def test_normalize_rejects_invalid_in_memory_input(study):
    meth, unmeth = (read_layer(study.normalized_store, name) for name in ("meth", "unmeth"))
    for source, method, expected_message in [
        ((meth, unmeth.iloc[:, 1:]), "gmqn", "same probes and samples"),
        ((meth.iloc[[0, 0, 1]], unmeth), "gmqn", "repeats probe ids"),
        ((meth.to_numpy(), unmeth.to_numpy()), "gmqn", "row ids in `probes`"),
        (meth / (meth + unmeth), "gmqn", "GMQN needs signals"),
        (meth, "bmiq", "not betas"),
        (meth.reset_index(drop=True), "bmiq", "labelled with probe ids"),
    ]:
        with pytest.raises(gpumeth.GpumethError, match=expected_message):
            gpumeth.normalize(source, method=method, manifest=study.manifest)
