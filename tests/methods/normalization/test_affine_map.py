"""The affine map, masked values, and layers that were made with earlier defaults."""

import shlex
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpumeth
from gpumeth.engine.devices import Device
from gpumeth.io.manifest.model import ProbeCode
from gpumeth.methods.normalization.affine import AffineMap
from gpumeth.methods.normalization.config import NormalizationConfig, parse_normalization_config
from gpumeth.methods.normalization.levels import estimate_levels
from gpumeth.methods.normalization.probe_groups import build_probe_design
from gpumeth.methods.normalization.reference import BUILT_IN_REFERENCE, MixtureComponents, Reference
from gpumeth.store.masked_values import mask_betas, unmask_betas
from gpumeth_kernels.arrays import to_host
from support import ROOT, assert_same_values, read_layer

PROBE_CODES = np.repeat(
    [ProbeCode.GREEN | ProbeCode.TYPE_I, ProbeCode.RED | ProbeCode.TYPE_I, ProbeCode.TYPE_II], 2000
)
DESIGN = build_probe_design(PROBE_CODES, Device())


def simulate_signals(seed, red_gain=1.0, red_background=400):
    rng = np.random.default_rng(seed)
    beta, total = rng.beta(0.15, 0.2, len(PROBE_CODES)), rng.gamma(5, 1800, len(PROBE_CODES))
    signals = {}
    for name, fraction in (("meth", beta), ("unmeth", 1 - beta)):
        intensity = total * fraction + rng.gamma(3, 60, len(PROBE_CODES))
        is_red = getattr(DESIGN, f"{name}_is_red")
        values = np.where(is_red, red_gain * intensity + red_background, intensity + 200)
        signals[name] = values.round().astype(np.float32)[None]
    return signals


def map_signals(signals, reference=BUILT_IN_REFERENCE):
    levels = estimate_levels(signals["meth"], signals["unmeth"], DESIGN)
    affine = AffineMap.from_levels(levels, DESIGN, reference, before_bmiq=False)
    return affine.map_signals(signals), levels


@given(st.integers(0, 1000), st.floats(0.3, 3), st.floats(-300, 2000))
def test_affine_map_is_increasing_and_positive(seed, red_gain, red_background):
    signals = simulate_signals(seed, red_gain, red_background)
    mapped, _ = map_signals(signals)
    for name in signals:
        for is_red in (False, True):
            columns = getattr(DESIGN, f"{name}_is_red") == is_red
            _, first_indices = np.unique(signals[name][0, columns], return_index=True)
            sorted_signals = mapped[name][0, columns][first_indices]
            assert sorted_signals[0] > 0 and (np.diff(sorted_signals) > 0).all()


@pytest.mark.slow
@given(st.integers(0, 1000), st.floats(0.3, 3), st.floats(-300, 2000))
def test_affine_map_removes_gain_and_background(seed, red_gain, red_background):
    expected, _ = map_signals(simulate_signals(seed))
    actual, _ = map_signals(simulate_signals(seed, red_gain, red_background))
    np.testing.assert_allclose(actual["unmeth"], expected["unmeth"], rtol=0.02)


def test_affine_map_matches_formula():
    signals = simulate_signals(1)
    green, red = MixtureComponents(100, 50, 4100, 2000), MixtureComponents(300, 150, 6300, 3000)
    mapped, levels = map_signals(signals, Reference(green, red))
    weight = (levels.green.fit[0, 0] + levels.red.fit[0, 0]) / 2
    type1_red = np.hstack([values[0, 2000:4000] for values in signals.values()])
    background = np.quantile(type1_red, 0.6 * weight)
    high_mean = type1_red[type1_red > np.quantile(type1_red, weight)].mean()
    linear_signals = (signals["unmeth"][0, 2000:] - background) * 5000 / (high_mean - background)
    expected = (linear_signals + np.sqrt(linear_signals**2 + 4 * 150**2)) / 2
    np.testing.assert_allclose(mapped["unmeth"][0, 2000:], expected, rtol=0.01)


def test_affine_betas_match_mapped_signals():
    signals = simulate_signals(2)
    levels = estimate_levels(signals["meth"], signals["unmeth"], DESIGN)
    affine = AffineMap.from_levels(levels, DESIGN, BUILT_IN_REFERENCE, before_bmiq=True)
    signals = {name: values / 8 for name, values in signals.items()}
    signals["meth"][0, ::100] = np.nan
    meth, unmeth = affine.map_signals(signals).values()
    betas, is_background = affine.compute_betas(signals)
    np.testing.assert_allclose(betas, meth / (meth + unmeth), rtol=1e-6)
    limits = sum(
        levels.background[0, 1 * is_red] for is_red in (DESIGN.meth_is_red, DESIGN.unmeth_is_red)
    )
    np.testing.assert_array_equal(is_background, signals["meth"] + signals["unmeth"] <= limits)
    assert 0.1 < is_background.mean() < 0.9


@pytest.mark.slow
def test_switched_probe_uses_opposite_channel(study, device):
    """A SNP at the extension base moves a type I probe's signals to the other colour."""
    original = gpumeth.open(study.normalized_store).drop_vars(["flags", "beta_raw", "beta"]).load()
    totals = (original["meth"] + original["unmeth"]).min("sample")
    probes = totals.sel(probe=original["type1_probe"].to_numpy()).to_pandas().nlargest(5).index
    switched = original.copy(deep=True)
    for name in ("meth", "unmeth"):
        switched[name].loc[probes] = original[f"oob_{name}"].loc[probes].to_numpy()
        switched[f"oob_{name}"].loc[probes] = original[name].loc[probes].to_numpy()
    expected = read_layer(study.normalized_store).loc[probes]
    actual = gpumeth.normalize(switched, device=device)["beta"].to_pandas().loc[probes]
    np.testing.assert_allclose(actual, expected, atol=0.04)
    for options in ({"method": "noob"}, {"map": "monotone"}):
        assert gpumeth.normalize(switched, **options)["beta"].loc[probes].isnull().all()


def test_mask_betas_round_trips_through_nan_payload(xp):
    rng = np.random.default_rng(1)
    betas, is_masked = rng.random((3, 500), np.float32), rng.random((3, 500)) < 0.5
    betas[:, :3], is_masked[0], is_masked[1] = (0, 1, np.nan), True, False
    masked = xp.asarray(betas.copy())
    mask_betas(masked, xp.asarray(is_masked))
    np.testing.assert_array_equal(to_host(masked), np.where(is_masked, np.nan, betas))
    for values in (masked, masked.astype(np.float64), masked.T.copy().T):
        np.testing.assert_allclose(to_host(unmask_betas(values)), betas, atol=2e-7)
    mask_betas(masked, xp.asarray(np.zeros_like(is_masked)), xp.asarray([False, True, False]))
    betas[1] = np.nan
    np.testing.assert_allclose(to_host(unmask_betas(masked)), betas, atol=2e-7)
    processor_nans = np.array([0x7FC00000, 0xFFC00000, 0x7FFFFFFF], np.uint32).view(np.float32)
    assert np.isnan(to_host(unmask_betas(xp.asarray(processor_nans)))).all()


@pytest.mark.slow
def test_correct_preserves_masked_values(study):
    gpumeth.normalize(study.normalized_store, mask=False, out="unmasked")
    gpumeth.correct(study.normalized_store, batch="case", keep="none")
    corrected = read_layer(study.normalized_store, "beta_combat")
    is_masked = read_layer(study.normalized_store).isna().to_numpy()
    expected = read_layer(study.normalized_store, "unmasked").to_numpy()[is_masked]
    assert len(expected) > 50
    np.testing.assert_allclose(unmask_betas(corrected.to_numpy())[is_masked], expected, atol=2e-7)


@pytest.fixture
def legacy_store(tmp_path):
    shutil.unpack_archive(ROOT / "tests/stores/format2.tar.gz", tmp_path, filter="data")
    return tmp_path / "format2.zarr"


@pytest.mark.slow
def test_legacy_defaults_reproduce_legacy_layer(legacy_store):
    signals = gpumeth.open(legacy_store).drop_vars(["flags", "beta_raw", "beta"])
    actual = gpumeth.normalize(signals, map="monotone", detection="poobah")["beta"]
    np.testing.assert_allclose(actual, read_layer(legacy_store), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--method", "gmqn+bmiq"), ("--map", "monotone")])
def test_normalize_keeps_map_of_legacy_layer(options, legacy_store, cli):
    before = read_layer(legacy_store)
    result = cli("normalize", legacy_store, *options)
    assert result.code == 0 and "0 samples done" in result.out
    assert "--map affine` rebuilds" in result.err
    assert_same_values(read_layer(legacy_store), before)


@pytest.mark.slow
def test_new_arrays_use_legacy_map_and_mask(study, cli):
    options = {"store": study.store, "manifest": study.manifest}
    gpumeth.run(study.get_idat_path(0), map="monotone", detection="poobah", **options)
    assert "--map affine` rebuilds" in cli(*study.run_arguments, "--method", "gmqn+bmiq").err
    signals = gpumeth.open(study.normalized_store).drop_vars(["flags", "beta_raw", "beta"])
    expected = gpumeth.normalize(signals, map="monotone", detection="poobah")["beta"]
    assert_same_values(read_layer(study.store), expected.to_pandas())


@pytest.mark.slow
def test_rebuild_command_matches_new_import(legacy_store, cli):
    command = cli("info", legacy_store).out.split("`")[1]
    assert cli(*shlex.split(command)[1:]).code == 0
    signals = gpumeth.open(legacy_store).drop_vars(["flags", "beta_raw", "beta"])
    expected = gpumeth.normalize(signals)
    assert_same_values(read_layer(legacy_store), expected["beta"].to_pandas())
    assert "rebuilds" not in cli("info", legacy_store).out


CUSTOM_REFERENCE = Reference(MixtureComponents(1, 2, 30, 4), MixtureComponents(5, 6, 70, 8))
LEGACY_CONFIG = NormalizationConfig("gmqn", "monotone", CUSTOM_REFERENCE, False, "poobah")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, LEGACY_CONFIG),
        ({"method": "gmqn", "reference": CUSTOM_REFERENCE, "mask": False}, LEGACY_CONFIG),
        ({"map": "monotone"}, LEGACY_CONFIG),
        ({"map": "affine"}, replace(LEGACY_CONFIG, map="affine")),
        ({"detection": "total"}, replace(LEGACY_CONFIG, detection="total")),
        ({"method": "noob"}, NormalizationConfig("noob", mask=False, detection="poobah")),
        ({"mask": True}, replace(LEGACY_CONFIG, mask=True)),
        ({"reference": "built-in"}, replace(LEGACY_CONFIG, reference=BUILT_IN_REFERENCE)),
        ({"map": "published"}, replace(LEGACY_CONFIG, map="published", detection="total")),
    ],
)
def test_config_resolves_against_existing_layer(options, expected):
    assert parse_normalization_config(**options).resolve_config(LEGACY_CONFIG) == expected


@pytest.mark.slow
def test_reference_sd_sets_beta_lower_bound(study):
    store, colours = study.normalized_store, (BUILT_IN_REFERENCE.green, BUILT_IN_REFERENCE.red)
    narrow_reference = Reference(*(replace(c, dim_sd=c.dim_sd / 4) for c in colours))
    betas = gpumeth.normalize(gpumeth.open(store), reference=narrow_reference)["beta"].to_pandas()
    low_quantiles = pd.concat([betas.quantile(0.05), read_layer(store).quantile(0.05)], axis=1)
    assert (low_quantiles.iloc[:, 0] < 0.5 * low_quantiles.iloc[:, 1]).all()
