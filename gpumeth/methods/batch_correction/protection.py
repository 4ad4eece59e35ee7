"""Protection of undeclared biology: genotype-like clusters, and sex effects on X and Y."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from gpumeth.cohort.matrix import BetaMatrix
from gpumeth.methods.batch_correction.batch_design import MIN_BATCH_SIZE, Batches
from gpumeth.stats.formula import find_dependent_column
from gpumeth.stats.least_squares import build_groups, encode_groups, stack_group_codes
from gpumeth.store.recorded_sex import find_sex_columns, parse_sex_column
from gpumeth.utils.messages import get_logger
from gpumeth.utils.type_inference import as_text
from gpumeth_kernels.arrays import Array
from gpumeth_kernels.cluster_merging import TECHNICAL_CRAMERS_V, Groupings, merge_technical_clusters
from gpumeth_kernels.grouped import SampleGroups
from gpumeth_kernels.m_values import to_m_values
from gpumeth_kernels.modes import MAX_CUTS, find_cuts

log = get_logger(__name__)

AMBIGUOUS_CRAMERS_V = 0.5  # between a cluster and the batches or slides
_MIN_SEX_PROBES, _MAX_SEX_PROBES = 10, 1000
_MIN_SEX_SEPARATION = 5.0  # SD


def select_sex_column(samples: pd.DataFrame) -> str | None:
    """Return the preferred column that records the sex of any of `samples`."""
    names = find_sex_columns(samples.columns)
    usable_names = (
        name for name in names if not np.isnan(parse_sex_column(samples[name]).values).all()
    )
    return next(usable_names, names[0] if names else None)


def read_recorded_sex(samples: pd.DataFrame) -> np.ndarray:
    """Return each sample's sex as 0, 1 or NaN. Of two codes such as 1 and 2, the first is 0."""
    if (name := select_sex_column(samples)) is None:
        return np.full(len(samples), np.nan)
    return parse_sex_column(samples[name]).values


def is_on_sex_chromosome(probes: pd.DataFrame) -> np.ndarray:
    if "probe_chromosome" not in probes:
        return np.zeros(len(probes), bool)
    on_xy = probes["probe_chromosome"].astype("str").str.fullmatch("(?i)(chr)?[XY]")
    return on_xy.to_numpy(bool, copy=True)  # a read-only array would compile a kernel again


def build_groupings(group_codes: list[np.ndarray], matrix: BetaMatrix) -> Groupings:
    """Return one grouping for each of `group_codes`, in which -1 excludes a sample."""
    codes, bounds = stack_group_codes(group_codes)
    order, starts = build_groups(codes.ravel(), matrix)
    return Groupings(order % codes.shape[1], starts, matrix.to_device(bounds))


def _infer_sex(matrix: BetaMatrix, on_xy: np.ndarray) -> np.ndarray:
    """Split the samples along the first component of X and Y probes; all NaN if not bimodal."""
    indices = np.flatnonzero(on_xy)
    unknown_sex = np.full(len(matrix.samples), np.nan)
    if len(indices) < _MIN_SEX_PROBES or len(unknown_sex) < 4:
        return unknown_sex
    m = to_m_values(matrix.read_probes(indices[:: -(-len(indices) // _MAX_SEX_PROBES)]))
    centred = (pd.DataFrame(m) - pd.DataFrame(m).mean()).fillna(0).to_numpy(np.float64)
    score = centred @ np.linalg.eigh(centred.T @ centred)[1][:, -1]
    sorted_scores, lower_counts = np.sort(score), np.arange(1, len(score))
    between_ss = (
        np.cumsum(sorted_scores)[:-1] ** 2
        * len(score)
        / (lower_counts * (len(score) - lower_counts))
    )
    is_upper = score > sorted_scores[between_ss.argmax()]
    sd = np.sqrt(max(score @ score - between_ss.max(), 1e-12) / (len(score) - 2))
    if (
        not is_upper.any()
        or score[is_upper].mean() - score[~is_upper].mean() < _MIN_SEX_SEPARATION * sd
    ):
        return unknown_sex
    upper_count, lower_count = is_upper.sum(), (~is_upper).sum()
    log.info(f"The sexes inferred from X and Y have {upper_count:,} and {lower_count:,} samples.")
    return is_upper.astype(float)


def build_sex_term(matrix: BetaMatrix, on_xy: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return a design of 0 or 1 columns, and whether sex is recorded. Missing sex is inferred."""
    sex = read_recorded_sex(matrix.samples)
    is_known = ~np.isnan(sex)
    if on_xy.any() and not is_known.all():
        inferred_sex = _infer_sex(matrix, on_xy)
        agreement = (inferred_sex == sex)[is_known].mean() if is_known.any() else 1
        sex = np.where(is_known, sex, inferred_sex if agreement >= 0.5 else 1 - inferred_sex)
    if not on_xy.any() or len(set(sex[~np.isnan(sex)])) < 2:
        return np.empty((len(sex), 0)), False
    return np.nan_to_num(sex, nan=0.5)[:, None], bool(is_known.any())


@dataclass
class Protection:
    """Each probe's preserved effects in addition to `--keep`, as found by `detect_clusters`."""

    matrix: BetaMatrix
    on_xy: np.ndarray
    sex_design: np.ndarray  # samples by 0 or 1 columns
    sex_is_recorded: bool
    is_skipped: np.ndarray  # probes that are not corrected
    is_listed: np.ndarray  # known from other studies to be clustered
    groupings: Groupings | None = None  # sex, batches and slides; None disables cluster detection
    cuts: np.ndarray = field(init=False)
    max_cramers_v: np.ndarray = field(init=False)  # the highest V of any cluster found

    def __post_init__(self) -> None:
        probe_count = len(self.on_xy)
        self.cuts = np.full((MAX_CUTS, probe_count), np.inf, np.float32)
        self.max_cramers_v = np.full(probe_count, np.nan)

    @classmethod
    def create_disabled(cls, matrix: BetaMatrix) -> "Protection":
        on_xy, is_skipped, is_listed = np.zeros((3, len(matrix.probes)), bool)
        return cls(matrix, on_xy, np.empty((len(matrix.samples), 0)), False, is_skipped, is_listed)

    @classmethod
    def from_batches(
        cls, matrix: BetaMatrix, batches: Batches, is_listed: np.ndarray
    ) -> "Protection":
        group_codes = [batches.codes]
        if "slide" in matrix.samples and batches.labels.name != "slide":
            codes, slides = encode_groups(as_text(matrix.samples["slide"]), MIN_BATCH_SIZE)
            group_codes += [codes] if len(slides) > 1 else []
        on_xy = is_on_sex_chromosome(matrix.probes)
        sex, is_recorded = build_sex_term(matrix, on_xy)
        is_fitted = batches.codes >= 0
        is_confounded = find_dependent_column(sex[is_fitted], batches.codes[is_fitted]) is not None
        if is_confounded:
            log.warning("No batch has both sexes, so probes on X and Y are left uncorrected.")
        codes, names = pd.factorize(read_recorded_sex(matrix.samples))
        sex_codes = codes if len(names) > 1 else np.full(len(codes), -1)
        groupings = build_groupings([sex_codes, *group_codes], matrix)
        return cls(matrix, on_xy, sex, is_recorded, on_xy & is_confounded, is_listed, groupings)

    def detect_clusters(
        self, probe_slice: slice, m: Array, batches: SampleGroups
    ) -> tuple[Array, Array, Array]:
        """Return the tile's `cuts`, `max_cramers_v` and `is_skipped`, on the device."""
        to_device = self.matrix.to_device
        is_skipped = to_device(self.is_skipped[probe_slice])
        if not self.groupings:
            cuts, max_v = self.cuts[:, probe_slice], self.max_cramers_v[probe_slice]
            return to_device(cuts), to_device(max_v), is_skipped
        cuts = find_cuts(m, batches.order)
        # If no batch has both sexes, any correction would remove the sex effect.
        max_v, is_confounded = merge_technical_clusters(m, self.groupings, cuts)
        is_undetected = to_device(self.is_listed[probe_slice]) & self.matrix.xp.isinf(cuts[0])
        return cuts, max_v, is_skipped | is_confounded | is_undetected

    def build_report(self, is_corrected: np.ndarray, has_values: np.ndarray) -> pd.DataFrame:
        """Return the action taken for each probe for which `has_values` is true."""
        cluster_counts = np.isfinite(self.cuts).sum(axis=0) + 1
        is_ambiguous = self.max_cramers_v >= AMBIGUOUS_CRAMERS_V
        actions = {
            "left as listed": self.is_skipped & self.is_listed,
            "left for sex": self.is_skipped,
            "left constant": ~is_corrected,
            "clusters kept, ambiguous": (cluster_counts > 1) & is_ambiguous,
            "clusters kept": cluster_counts > 1,
            "sex kept": self.on_xy & bool(self.sex_design.shape[1]),
            "clusters follow batch": self.max_cramers_v >= TECHNICAL_CRAMERS_V,
        }
        codes = np.select(list(actions.values()), range(len(actions)), len(actions))
        columns = {
            "action": pd.Categorical.from_codes(codes, pd.Index([*actions, "corrected"])),
            "clusters": cluster_counts,
            "cramers_v": self.max_cramers_v,
        }
        return pd.DataFrame(columns, self.matrix.probes.index.rename("probe_id"))[has_values]
