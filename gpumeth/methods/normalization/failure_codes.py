"""The causes of a failure to normalize an array."""

from enum import Enum

from gpumeth.methods.normalization.mixture import MIN_SIGNAL_COUNT

_THREE_STATE_MESSAGE = "betas do not fall into unmethylated, half and fully methylated groups."


class FailureCode(Enum):
    NONE = ""
    TOO_FEW_SIGNALS = f"GMQN needs {MIN_SIGNAL_COUNT} or more type I signals in each colour."
    NO_GREEN_FIT = "GMQN could not fit two components to the green type I signals."
    NO_RED_FIT = "GMQN could not fit two components to the red type I signals."
    NO_TYPE1_FIT = f"BMIQ failed: the type I {_THREE_STATE_MESSAGE}"
    NO_TYPE2_FIT = f"BMIQ failed: the type II {_THREE_STATE_MESSAGE}"
    ALL_MASKED = "Every probe failed detection."
    NO_VARIANCE = "The signals of one colour or probe type are missing, or nearly all equal."
    NO_BACKGROUND = "The out-of-band signals of one colour are missing, or nearly all equal."
    NO_CONTROLS = "The normalization or negative controls of one colour are missing or too weak."
    NO_SUBSET = "SWAN needs probes of both types with one, two and three CpGs."
    NO_ENMIX_FIT = "ENmix could not fit two components to the signals above background."

    @property
    def code(self) -> int:
        return list(FailureCode).index(self)


class NormalizationError(Exception):
    """A failure of one array, which does not affect the others."""

    def __init__(self, failure: FailureCode) -> None:
        super().__init__(failure.value)
        self.failure = failure
