"""The printed summaries and exit statuses that are common to several commands."""

from gpumeth.errors import format_count
from gpumeth.options import DataFrame
from gpumeth.registry import Arguments
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

EXIT_INVALID_INPUT = 2
EXIT_PARTIAL_FAILURE = 3
MAX_LISTED_FAILURES = 20


def print_sample_statuses(statuses: DataFrame, _: Arguments) -> int | None:
    for store, rows in statuses.groupby("store", sort=False):
        done_count, present_count, failed_count = (
            (rows["status"] == s).sum() for s in ("ok", "present", "failed")
        )
        print(
            f"{store}: {format_count(done_count, 'sample')} done, {present_count:,} already there, "
            f"{failed_count:,} failed."
        )
    failures = statuses[statuses["status"] == "failed"]
    for sample, reason in failures["reason"].items():
        log.info(f"failed: {sample}: {reason}", extra={"facts": {"failed": sample}})
    return EXIT_PARTIAL_FAILURE if len(failures) else None


def print_pipeline_steps(table: DataFrame, _: Arguments) -> int | None:
    for name, status, failed_count, seconds in table.itertuples():
        duration = f" in {seconds:,.1f} s" if status == "done" else ""
        failures = f"; {failed_count:,} failed" if failed_count else ""
        print(f"{name:<10} {status}{duration}{failures}")
    return EXIT_PARTIAL_FAILURE if table["failed"].any() else None


def print_probe_count(table: DataFrame, arguments: Arguments) -> None:
    print(f"{arguments['out']}: {format_count(len(table), 'probe')}.")
