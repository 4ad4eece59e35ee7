"""Serialization of task functions for worker processes, without process-local state."""

import io
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from gpumeth.engine.devices import Device, select_device
from gpumeth.errors import GpumethError


class SizedPlaceholder:
    """A placeholder for a large table. Any use other than `len` fails."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length


@cache
def _get_worker_device(device_name: str) -> Device:
    return select_device(device_name)


def _require_store(path: str) -> Path:
    if not Path(path).is_dir():
        raise GpumethError(
            f"A Dask worker cannot see the store {path}. Put it on a file system that all workers "
            'share, or run in this process with scheduler="threads".'
        )
    return Path(path)


class _StorePath(str):
    """Unpickles as a `Path`, after checking that the worker has that directory."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _require_store, (str(self),)


class _TaskPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Device):
            return _get_worker_device, ("cpu" if value.xp is np else "gpu",)
        if isinstance(value, Path):  # a worker has a different working directory
            return Path, (str(value.absolute()),)
        if hasattr(type(value), "get_worker_state"):
            state = value.get_worker_state()
            if isinstance(path := state.get("path"), Path) and path.is_dir():
                state = state | {"path": _StorePath(path.absolute())}
            return object.__new__, (type(value),), state
        return super().reducer_override(value)


def serialize_task(task_function: Callable[[Any], Any]) -> bytes:
    _TaskPickler(file := io.BytesIO()).dump(task_function)
    return file.getvalue()
