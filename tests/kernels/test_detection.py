"""The kernels of import and detection, against direct NumPy implementations."""

import google_crc32c
import numpy as np

from gpumeth_kernels import detection
from gpumeth_kernels.arrays import to_host
from gpumeth_kernels.beads import BeadTable
from gpumeth_kernels.chunk_io import compute_crc32c


def make_signals(rng, shape):
    signals = rng.uniform(-5, 300, shape).astype(np.float32)
    signals[rng.random(shape) < 0.05] = np.nan
    signals[:, 7] = 70_000
    return signals


def make_type1_arguments(rng):
    columns = np.sort(rng.choice(900, 400, replace=False)).astype(np.int32)
    signals = [make_signals(rng, (3, length)) for length in (400, 400, 900, 900)]
    oob_meth, oob_unmeth, meth, unmeth = signals
    peak = np.fmax(oob_meth, oob_unmeth)
    is_present = ~np.isnan(oob_meth + oob_unmeth)
    is_stronger = is_present & (peak > meth[:, columns]) & (peak > unmeth[:, columns])
    return (*signals, columns, rng.random(900) < 0.6), is_stronger


def test_gather_signals_handles_saturated_absent_and_low_count_beads():
    rng = np.random.default_rng(0)
    means = rng.choice([0, 1, 500, 65_534, 65_535], (2, 300)).astype(np.uint16)
    counts = rng.choice([0, 1, 2, 3, 255], (2, 300)).astype(np.uint8)
    beads, is_red = rng.integers(0, 301, (2, 2000), np.int32), rng.random((2, 2000)) < 0.5
    for values in (means, counts):
        values.flags.writeable = False  # as from a file, so that the kernels are compiled once
    actual = np.empty((2, 2000), np.float32)
    table = BeadTable(tuple(means), tuple(counts), 3)
    is_low_count = table.gather_signals(BeadTable.get_entries(beads, is_red), *actual)
    signals = np.pad(np.where(counts > 0, means, np.nan), [(0, 0), (0, 1)], constant_values=np.nan)
    is_low = np.pad(counts < 3, [(0, 0), (0, 1)])
    np.testing.assert_array_equal(actual, signals[is_red.astype(int), beads])
    np.testing.assert_array_equal(is_low_count, is_low[is_red.astype(int), beads].any(axis=0))


def test_compute_crc32c_matches_library():
    values = np.arange(100_001, dtype=np.float32)
    assert compute_crc32c(values) == google_crc32c.value(values.tobytes())


def test_count_background_levels_matches_bincount(xp):
    arguments, is_stronger = make_type1_arguments(np.random.default_rng(1))
    *signals, columns, is_red = arguments
    out_of_band, in_band = np.stack(signals[:2], 1), np.stack(signals[2:], 1)[..., columns]
    weaker = np.where(is_stronger[:, None], in_band, out_of_band)
    groups = out_of_band[..., is_red[columns]], out_of_band[..., ~is_red[columns]], weaker
    actual, peaks = map(to_host, detection.count_background_levels(*map(xp.asarray, arguments)))
    np.testing.assert_array_equal(peaks, np.where(is_stronger, out_of_band.max(axis=1), 0))
    for index, group in enumerate(groups):
        for row, values in enumerate(group):
            levels = np.rint(values[~np.isnan(values)]).clip(0, 65_535).astype(int)
            np.testing.assert_array_equal(actual[row, index], np.bincount(levels, minlength=2**16))


def test_flag_switched_probes_applies_both_limits(xp):
    arguments, is_stronger = make_type1_arguments(np.random.default_rng(2))
    oob_meth, oob_unmeth, _, _, columns, is_red = arguments
    min_peaks, limits = np.array([250, 200, np.nan]), np.array([[150.0, 220], [200, 90], [0, 0]])
    flags = xp.ones((3, 900), np.uint8)
    peaks = np.fmax(oob_meth, oob_unmeth) * is_stronger
    arguments = oob_meth, oob_unmeth, peaks, columns, is_red, min_peaks, limits
    detection.flag_switched_probes(*map(xp.asarray, arguments), np.uint8(4), flags)
    is_detected = (oob_meth + oob_unmeth) / 2 > limits[:, np.where(is_red[columns], 0, 1)]
    is_switched = is_detected & (peaks >= min_peaks[:, None])
    expected = np.ones((3, 900))
    expected[:, columns] = np.where(is_switched, 4, 1)
    np.testing.assert_array_equal(to_host(flags), expected)


def test_count_probe_states_skips_missing_betas(xp):
    betas = np.array([[np.nan] * 4, [np.nan, 0.5, np.nan, 0.5], [np.nan, 0.5, 0.2, 0.9]], "f4")
    flags = np.array([[0, 0, 4, 4], [1, 2, 3, 0], [1, 1, 5, 6]], np.uint8)
    actual = detection.count_probe_states(xp.asarray(betas), xp.asarray(flags), 1, 2)
    assert to_host(actual).tolist() == [[0, 2, 3], [0, 0, 2], [0, 2, 3], [0, 2, 1]]


def test_compute_fraction_above_uses_limit_of_each_group(xp):
    rng = np.random.default_rng(3)
    meth, unmeth = make_signals(rng, (3, 900)), make_signals(rng, (3, 900))
    groups, limits = rng.integers(0, 4, 900, np.uint8), rng.uniform(100, 500, (3, 3)).astype("f4")
    actual = detection.compute_fraction_above(*map(xp.asarray, (meth, unmeth, groups, limits)))
    totals = (meth + unmeth)[:, groups > 0]
    above_counts = (totals > limits[:, groups[groups > 0] - 1]).sum(axis=1)
    np.testing.assert_allclose(to_host(actual), above_counts / (~np.isnan(totals)).sum(axis=1))
