"""Rewriting of the errors and log messages of one call, such as from flags to keywords."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gpumeth.errors import GpumethError

_rewriter: ContextVar[Callable[[str], str] | None] = ContextVar("rewriter", default=None)


@contextmanager
def rewrite_messages(rewrite: Callable[[str], str], *, override: bool = False) -> Iterator[None]:
    """Apply `rewrite` to every message. An enclosing call has precedence, unless `override`."""
    if _rewriter.get() and not override:
        yield
        return
    token = _rewriter.set(rewrite)
    try:
        yield
    except GpumethError as error:
        error.args = (rewrite(str(error)),)
        raise
    finally:
        _rewriter.reset(token)


def _rewrite_record(record: logging.LogRecord) -> bool:
    if rewrite := _rewriter.get():
        record.msg = rewrite(record.msg)
    return True


def get_logger(name: str) -> logging.Logger:
    """Return a logger whose messages follow `rewrite_messages`."""
    logger = logging.getLogger(name)
    logger.addFilter(_rewrite_record)
    return logger
