"""Reuse of large host buffers, whose page faults would cost half as much as filling them."""

import math
import weakref

import numpy as np
from numpy.typing import DTypeLike

from gpumeth.engine.devices import Device

PAGE_BYTES = 4096


def align_for_copying(buffer: np.ndarray) -> np.ndarray:
    """Return `buffer` from its first address in the middle of a page.

    A shard's chunks start a few bytes into a page. On AMD processors, a copy is several times
    slower if its target's offset in a page is just above its source's.
    """
    return buffer[(PAGE_BYTES // 2 - buffer.ctypes.data) % PAGE_BYTES // buffer.itemsize :]


class BufferPool:
    """A buffer returns to the pool when its last view is released, so a task may keep one."""

    def __init__(self) -> None:
        self._idle_buffers: list[np.ndarray] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return BufferPool, ()

    def acquire_buffer(self, device: Device, size: int) -> np.ndarray:
        """Return `size` uninitialized float32 values. This is thread-safe."""
        try:
            memory = self._idle_buffers.pop()
        except IndexError:
            memory = np.empty(0, np.float32)
        if len(memory) < size:
            memory = align_for_copying(
                device.allocate_host_buffer((size + PAGE_BYTES,), np.float32)
            )
        # Through a memoryview, so that NumPy makes `buffer`, not `memory`, the base of its views.
        buffer = np.frombuffer(memory.data, np.float32, size)
        weakref.finalize(buffer, self._idle_buffers.append, memory)
        return buffer

    def acquire_array(self, device: Device, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Return an uninitialized array of any `dtype`, as a view of `acquire_buffer`'s result."""
        size = math.prod(shape)
        buffer = self.acquire_buffer(device, math.ceil(size * np.dtype(dtype).itemsize / 4))
        return buffer.view(dtype)[:size].reshape(shape)

    def release_idle_buffers(self) -> None:
        self._idle_buffers.clear()
