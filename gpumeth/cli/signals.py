"""The signals that stop a command."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

_TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def handle_termination_signals() -> Iterator[None]:
    """Raise `KeyboardInterrupt` on the first signal, so that finished work is committed.

    A second signal kills the process.
    """
    received_signals: list[int] = []

    def handle_signal(signal_number: int, _: object) -> None:
        received_signals.append(signal_number)
        for termination_signal in _TERMINATION_SIGNALS:
            signal.signal(termination_signal, signal.SIG_DFL)
        raise KeyboardInterrupt

    is_main_thread = threading.current_thread() is threading.main_thread()
    handled_signals = _TERMINATION_SIGNALS if is_main_thread else ()
    previous_handlers = {number: signal.signal(number, handle_signal) for number in handled_signals}
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
        if received_signals:
            name = signal.Signals(received_signals[0]).name
            log.warning(f"Stopped by {name}. Committed results are kept. Rerun to resume.")
            sys.exit(128 + received_signals[0])
