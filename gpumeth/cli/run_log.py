"""A command's log, as text or JSON, and its summary file."""

import json
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from gpumeth.engine.context import record_metrics, reserve_summary
from gpumeth.engine.file_arguments import FileArgument, PathConflictError, check_outside_stores
from gpumeth.utils.filesystem import open_atomic
from gpumeth.version import __version__

_PREFIXES = {logging.WARNING: "warning: ", logging.ERROR: "error: "}
_SUMMARY_START = b'{\n  "version": '


class StderrLogHandler(logging.Handler):
    as_json = False

    def emit(self, record: logging.LogRecord) -> None:
        line = _PREFIXES.get(record.levelno, "") + record.getMessage()
        if self.as_json:
            created = datetime.fromtimestamp(record.created, UTC)
            fields = {
                "time": created.isoformat(timespec="milliseconds"),
                "level": record.levelname.lower(),
                "message": record.getMessage(),
            }
            line = json.dumps(fields | getattr(record, "facts", {}))
        # sys.stderr is looked up each time, because a progress bar redirects it.
        print(line, file=sys.stderr)


def _has_other_content(path: Path) -> bool:
    """Return whether `path` exists and is neither empty nor an earlier summary."""
    if not path.is_file():
        return path.exists()
    with path.open("rb") as file:
        return file.read(len(_SUMMARY_START)) not in (b"", _SUMMARY_START)


def _check_summary_path(path: Path) -> None:
    """Reject overwriting other files, including inputs that are found in a directory."""
    check_outside_stores(FileArgument("--summary", path))
    if _has_other_content(path):
        raise PathConflictError(
            f"--summary would overwrite {path}, which is not a summary. Choose another path."
        )


@contextmanager
def record_run(summary_path: Path | None, *, as_json: bool) -> Iterator[None]:
    """Set the log format, and write the summary on exit, even after an error."""
    for handler in logging.getLogger("gpumeth").handlers:
        if isinstance(handler, StderrLogHandler):
            handler.as_json = as_json
    if summary_path:
        summary_path = summary_path.absolute()  # a pipeline changes the working directory
        _check_summary_path(summary_path)
    start_timestamp, start_time = datetime.now(UTC).isoformat(timespec="seconds"), time.monotonic()
    with reserve_summary(summary_path), ExitStack() as exit_stack:
        steps = exit_stack.enter_context(record_metrics()) if as_json or summary_path else []
        try:
            yield
        except PathConflictError:
            summary_path = None
            raise
        finally:
            if summary_path and not _has_other_content(summary_path):
                header = {"version": __version__, "started": start_timestamp}
                seconds = round(time.monotonic() - start_time, 3)
                summary = header | {"seconds": seconds, "steps": steps}
                with open_atomic(summary_path) as file:
                    file.write(json.dumps(summary, indent=2).encode())
