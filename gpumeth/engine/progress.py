"""Progress on stderr: a bar on a terminal, plain lines in a log."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

_LOG_INTERVAL_SECONDS = 10.0


@contextmanager
def track_progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a callback that advances the progress. Silent if `label` is empty or INFO is off."""
    if not label:
        yield lambda amount: None
        return
    if log.isEnabledFor(logging.INFO) and sys.stderr.isatty():
        from rich import progress as bars
        from rich.console import Console

        columns = (*bars.Progress.get_default_columns(), bars.MofNCompleteColumn())
        with bars.Progress(*columns, console=Console(stderr=True)) as bar:
            task = bar.add_task(label, total=total)
            yield lambda amount: bar.advance(task, amount)
        return

    done_count = 0
    start_time = last_log_time = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done_count, last_log_time
        done_count += amount
        now = time.monotonic()
        if done_count == total or now - last_log_time >= _LOG_INTERVAL_SECONDS:
            last_log_time = now
            log.info(
                f"{label}: {done_count:,} of {total:,} in {now - start_time:.1f} s",
                extra={"facts": {"pass": label, "done": done_count, "count": total}},
            )

    yield advance


@contextmanager
def suppress_logging() -> Iterator[None]:
    """Log only errors, for a nested step whose messages are irrelevant to the user's command."""
    logger = logging.getLogger("gpumeth")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
