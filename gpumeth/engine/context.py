"""The context of one public function call: its resources and its metrics."""

import functools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_SAMPLING_INTERVAL_SECONDS = 0.02


@dataclass
class Step:
    name: str
    arguments: dict[str, Any]
    parent: "Step | None"
    passes: list[dict[str, Any]] = field(default_factory=list)
    uses_gpu: bool | None = None  # the choice of `--device auto`, once it is made
    exit_stack: ExitStack = field(default_factory=ExitStack)
    _contexts: dict[object, Any] = field(default_factory=dict)

    @property
    def root(self) -> "Step":
        return self.parent.root if self.parent else self

    def enter_context_once(self, key: object, factory: Callable[[], Any]) -> Any:
        """Enter the context from `factory` once per `key`. It exits when the step ends."""
        if key not in self._contexts:
            self._contexts[key] = self.exit_stack.enter_context(factory())
        return self._contexts[key]


_current_step: ContextVar[Step | None] = ContextVar("step", default=None)
_step_metrics: ContextVar[list[dict[str, Any]] | None] = ContextVar("metrics", default=None)
_summary_path: ContextVar[Path | None] = ContextVar("summary", default=None)


def get_current_step() -> Step:
    current_step = _current_step.get()
    assert current_step, "must be called within a function decorated with @step"
    return current_step


def enter_step_context(key: object, factory: Callable[[], Any]) -> None:
    """Enter a context for the rest of the running step, if there is one."""
    if current_step := _current_step.get():
        current_step.enter_context_once(key, factory)


@contextmanager
def record_metrics() -> Iterator[list[dict[str, Any]]]:
    """Yield a list that receives each step's metrics. Steps are measured only in this context."""
    step_metrics: list[dict[str, Any]] = []
    token = _step_metrics.set(step_metrics)
    try:
        yield step_metrics
    finally:
        _step_metrics.reset(token)


@contextmanager
def reserve_summary(path: Path | None) -> Iterator[None]:
    """Count the command's `--summary` file among the outputs of every step."""
    token = _summary_path.set(path)
    try:
        yield
    finally:
        _summary_path.reset(token)


def get_summary_path() -> Path | None:
    return _summary_path.get()


@contextmanager
def _measure_usage(metrics: dict[str, Any]) -> Iterator[None]:
    """Record elapsed time and peak memory in `metrics`.

    Memory is sampled, because the OS keeps only one peak for the lifetime of a process.
    """
    import psutil

    process, stop_event, start_time = psutil.Process(), threading.Event(), time.monotonic()
    metrics["peak_memory"] = process.memory_info().rss

    def sample_memory() -> None:
        while not stop_event.wait(_SAMPLING_INTERVAL_SECONDS):
            metrics["peak_memory"] = max(metrics["peak_memory"], process.memory_info().rss)

    threading.Thread(target=sample_memory, daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()
        metrics["seconds"] = round(time.monotonic() - start_time, 3)


@contextmanager
def measure_pass(label: str, count: int) -> Iterator[dict[str, Any]]:
    """Record the metrics of a pass over `count` samples or probes."""
    metrics: dict[str, Any] = {"pass": label, "count": count}
    current_step = _current_step.get()
    if _step_metrics.get() is None or not current_step or not label:
        yield metrics
        return
    with _measure_usage(metrics):
        yield metrics
    metrics["per_second"] = round(count / max(metrics["seconds"], 1e-3), 1)
    current_step.passes.append(metrics)


@contextmanager
def _record_step_metrics(current_step: Step) -> Iterator[None]:
    if (step_metrics := _step_metrics.get()) is None:
        yield
        return
    metrics: dict[str, Any] = {"step": current_step.name, "finished": False}
    try:
        with _measure_usage(metrics):
            yield
        metrics["finished"] = True
    finally:
        step_metrics.append(metrics := metrics | {"passes": current_step.passes})
        usage = f"{metrics['seconds']:,.1f} s, peak memory {metrics['peak_memory'] / 1e6:,.0f} MB"
        log.info(f"{current_step.name}: {usage}.", extra={"facts": metrics})


def _materialize(value: Any) -> Any:
    """Convert an iterator, such as `Path.glob`'s, to a list, which validation cannot exhaust."""
    return list(value) if isinstance(value, Iterator) else value


def step(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Give each call of `function` a `Step`, which owns its resources and records its metrics."""

    @functools.wraps(function)
    def run_step(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        positional: Any = tuple(map(_materialize, args))
        keywords: Any = {name: _materialize(value) for name, value in kwargs.items()}
        current_step = Step(function.__name__, {"": positional, **keywords}, _current_step.get())
        token = _current_step.set(current_step)
        try:
            with _record_step_metrics(current_step), current_step.exit_stack:
                return function(*positional, **keywords)
        finally:
            _current_step.reset(token)

    return run_step
