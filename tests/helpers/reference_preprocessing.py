"""Reference implementations, following the papers, of methods without stored R output.

Signals are (probe, sample) arrays; controls are tables by name.
"""

import numpy as np
from scipy import stats


def estimate_huber(x):
    mean = np.median(x)
    sd = 1.4826 * np.median(np.abs(x - mean))
    for _ in range(100):
        mean = x.clip(mean - 1.5 * sd, mean + 1.5 * sd).mean()
    return mean, sd


def map_to_quantiles(x, quantiles):
    fractions = (stats.rankdata(x) - 1) / (len(x) - 1)
    return np.interp(fractions, np.linspace(0, 1, len(quantiles)), quantiles)


def normalize_quantiles(matrix):
    target = np.sort(matrix, axis=0).mean(axis=1)
    return np.column_stack([map_to_quantiles(x, target) for x in matrix.T])


def fit_enmix(observed, out_of_band):
    """Return a function for the posterior mean signal, by unbinned EM and quadrature."""
    mu, sigma = estimate_huber(out_of_band)
    x = observed[observed >= mu] - mu
    bandwidth = 0.9 * min(x.std(ddof=1), stats.iqr(x) / 1.34) * len(x) ** -0.2
    points = np.linspace(x.min(), x.max(), 200)
    rate = stats.gaussian_kde(x, bandwidth / x.std(ddof=1))(points).max()
    low_weight, mean, sd = 0.5, (x.min() + x.max()) / 2, np.ptp(x) / 6
    for _ in range(1500):
        low_density = low_weight * rate * np.exp(-rate * x)
        high_density = (1 - low_weight) * np.exp(-0.5 * ((x - mean) / sd) ** 2) / sd / 2.5066283
        z = low_density / (low_density + high_density)
        low_weight, rate, mean = z.mean(), z.sum() / (z @ x), (1 - z) @ x / (1 - z).sum()
        sd = np.sqrt((1 - z) @ (x - mean) ** 2 / (1 - z).sum())
    low_weight = 1 - (1 - low_weight) * len(x) / len(observed)
    sd = np.sqrt(sd**2 - sigma**2)
    nodes, weights = np.polynomial.legendre.leggauss(60)

    def compute_posterior_mean(s):
        low, high = np.maximum(s - mu - 9 * sigma, 0), np.minimum(s, abs(s - mu) + 9 * sigma)
        signal = low[:, None] + (high - low)[:, None] * (nodes + 1) / 2
        high_density = stats.norm.pdf(signal, mean, sd) / stats.norm.sf(0, mean, sd)
        prior = low_weight * rate * np.exp(-rate * signal) + (1 - low_weight) * high_density
        posterior = weights * prior * stats.norm.pdf(s[:, None] - signal, mu, sigma)
        return (posterior * signal).sum(axis=1) / posterior.sum(axis=1)

    return compute_posterior_mean


def build_control_matrix(green, red, types, oob_green, oob_red):
    """Return the 42 control summaries of Fortin et al., standardized."""

    def select_by_name(table, pattern):
        return table[table.index.str.contains(pattern)]

    def select_by_type(table, control_type):
        return table[types == control_type]

    low_pattern, high_pattern, type2_pattern = r"[123] \(PM", r"[456] \(PM", "Specificity [123]"
    leak1 = select_by_name(red, low_pattern).mean() / select_by_name(green, low_pattern).mean()
    leak2 = select_by_name(green, high_pattern).mean() / select_by_name(red, high_pattern).mean()
    a, t = select_by_type(red, "NORM_A").mean(), select_by_type(red, "NORM_T").mean()
    c, g = select_by_type(green, "NORM_C").mean(), select_by_type(green, "NORM_G").mean()
    rows = [
        select_by_name(green, "I.C[123]").mean() + select_by_name(red, "I.C[456]").mean(),
        select_by_type(red, "BISULFITE CONVERSION II").mean(),
        select_by_name(green, rf"\([CG]\)|Hyb|Biotin \(High|Target|{low_pattern}|{type2_pattern}"),
        select_by_name(red, rf"\([AT]\)|DNP \(High|{high_pattern}|{type2_pattern}"),
        *(leak1, leak2, (leak1 + leak2) / 2),
        select_by_name(green, type2_pattern).mean() / select_by_name(red, type2_pattern).mean(),
        *(a, c, g, t, (c + g) / (a + t)),
        np.quantile(oob_green, [0.01, 0.5, 0.99], axis=0),
        np.median(oob_green, axis=0) / np.median(oob_red, axis=0),
    ]
    return stats.zscore(stats.zscore(np.vstack(rows).T, ddof=1).clip(-3, 3), ddof=1)


def apply_funnorm(matrix, controls):
    quantiles = np.quantile(matrix, np.linspace(0, 1, 500), axis=0)
    quantiles[0], quantiles[-1] = 0, quantiles[-2] + 1000
    components = np.linalg.svd(controls - controls.mean(axis=0), full_matrices=False)[0][:, :2]
    residuals = quantiles - quantiles @ components @ components.T
    residuals = np.maximum.accumulate(residuals.clip(0), axis=0)
    return np.column_stack(
        [map_to_quantiles(x, q) for x, q in zip(matrix.T, residuals.T, strict=True)]
    )
