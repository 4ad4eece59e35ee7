"""The names that a store reserves: axes, imported layers and sample columns."""

from collections.abc import Iterable
from typing import NamedTuple

PROBE = "probe"
SAMPLE = "sample"
TYPE1_PROBE = "type1_probe"
CONTROL = "control"
PHENOTYPE = "phenotype_sample"  # the rows of the long table, indexed by sample id

INTERNAL_DIRECTORY = ".gpumeth"

SAMPLE_ACCESSION = r"GSM\d+"


class LayerSpec(NamedTuple):
    axis: str
    dtype: str
    description: str


IMPORTED_LAYERS = {
    "meth": LayerSpec(PROBE, "float32", "methylated signal"),
    "unmeth": LayerSpec(PROBE, "float32", "unmethylated signal"),
    "beta_raw": LayerSpec(PROBE, "float32", "imported beta, or M / (M + U); never masked"),
    "flags": LayerSpec(
        PROBE, "uint8", "1: failed detection, 2: fewer than three beads, 4: switched colour"
    ),
    "detection_p": LayerSpec(PROBE, "float32", "deposited detection p-value"),
    "oob_meth": LayerSpec(TYPE1_PROBE, "float32", "methylated bead in the other colour"),
    "oob_unmeth": LayerSpec(TYPE1_PROBE, "float32", "unmethylated bead in the other colour"),
    "control_green": LayerSpec(CONTROL, "float32", "control bead, green"),
    "control_red": LayerSpec(CONTROL, "float32", "control bead, red"),
}
DEFAULT_LAYER = "beta"
# The values of `export --layer` that are not layers.
TABLE_NAMES = ("samples", "phenotypes", "series")

# The bits of `flags`.
FAILED_DETECTION = 1
LOW_BEAD_COUNT = 2
SWITCHED_CHANNEL = 4  # a type I probe whose signal is in the out-of-band layers
MIN_BEAD_COUNT = 3

# The values of `import_status` and of each derived layer's `<layer>_status`.
OK = "ok"
FAILED = "failed"
PENDING = "pending"
REMOVED = "removed"
SKIPPED = "skipped"  # by a layer whose method does not apply to the sample

# The id prefix of the empty columns that fill a corrupt shard. Their status is REMOVED.
PADDING_PREFIX = "padding-"

DUPLICATE_OF = "import_duplicate_of"
SNPS_ALIGNED = "import_snps_aligned"  # `merge` has given its SNP betas the orientation of 450K

BACKGROUND_COLUMNS = ("oob_green_median", "oob_green_sd", "oob_red_median", "oob_red_sd")
COUNT_COLUMNS = ("probes_missing", "probes_undetected", "probes_few_beads")
QC_STATUS = "qc_status"
QC_SUBJECT = "qc_person"
QC_GENOTYPES = "qc_genotypes"
QC_MEASURED_FROM = "qc_measured_from"  # the fingerprint of the values that were measured
QC_VERSION = "qc_metrics_version"
QC_NOT_CHECKED = "qc_not_checked"
QC_SKETCH = "qc_beta_sketch"
QC_TEXT_COLUMNS = (
    QC_STATUS,
    "qc_reasons",
    "qc_notes",
    QC_NOT_CHECKED,
    "qc_sex",
    QC_SUBJECT,
    QC_GENOTYPES,
    QC_SKETCH,
    QC_MEASURED_FROM,
)
QC_BETA_METRICS = (
    "qc_beta_count",
    "qc_missing",
    "qc_beta_mean",
    "qc_beta_sd",
    "qc_bimodality",
    "qc_profile_correlation",
    "qc_cohort_correlation",
    "qc_x_methylation",
    "qc_y_contrast",
)
QC_METRICS = (
    "qc_detection",
    "qc_detection_negative",
    "qc_few_beads",
    "qc_intensity",
    "qc_dye_bias",
    "qc_x",
    "qc_y",
    "qc_snp_outliers",
    *QC_BETA_METRICS,
)
QC_COLUMNS = (*QC_TEXT_COLUMNS, *QC_METRICS, QC_VERSION)
QC_CONTROL_PREFIX = "qc_control_"
# Columns that only gpumeth writes. A sheet may set `slide`, `position` and `plate`.
RESERVED_COLUMNS = (
    "import_status",
    "import_reason",
    "excluded",
    "import_kind",
    "import_file",
    "import_stamp",
    "import_fingerprint",
    "import_sketch",
    "import_platform",
    "import_note",
    "import_replaced_values",
    DUPLICATE_OF,
    SNPS_ALIGNED,
    "scan_date",
    "detection_rule",
    *COUNT_COLUMNS,
    *BACKGROUND_COLUMNS,
    *QC_COLUMNS,
)
# A normalized layer adds these columns as `<layer>_<name>`. Only GMQN adds `GMQN_COLUMNS`.
COLOURS = ("green", "red")
MIXTURE_PARAMETERS = ("dim_weight", "dim_mean", "dim_sd", "bright_mean", "bright_sd")
GMQN_COLUMNS = ("map", *(f"{colour}_{name}" for colour in COLOURS for name in MIXTURE_PARAMETERS))
NORMALIZATION_COLUMNS = ("status", "reason", "undetected", *GMQN_COLUMNS)
CATEGORY_COLUMNS = ("slide", "position", "plate")

# Marks a layer that is being rebuilt, and its columns. Readers do not see them.
STAGED_PREFIX = ".next."


def sort_user_columns_first(names: Iterable[object]) -> list[str]:
    """Return `names` with reserved columns last, for a message that truncates the list."""
    suffixes = tuple(f"_{name}" for name in NORMALIZATION_COLUMNS)

    def is_reserved(name: str) -> bool:
        is_fixed = name in RESERVED_COLUMNS or name.startswith(QC_CONTROL_PREFIX)
        return is_fixed or name.endswith(suffixes)

    return sorted(map(str, names), key=is_reserved)
