"""Compute devices, and transfers between host and device memory."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from gpumeth.errors import GpumethError, validate_choice
from gpumeth_kernels import arrays
from gpumeth_kernels.arrays import Array

# Named arrays with equal row counts. Rows are processed independently.
RowArrays: TypeAlias = dict[str, Array]
Result = TypeVar("Result")


class Device:
    """The CPU, which operates on host arrays without transfers."""

    xp: ModuleType = np

    def __init__(self, name: str = "the CPU") -> None:
        self.name = name

    def allocate_host_buffer(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Return an uninitialized host array in the memory that transfers fastest."""
        return np.empty(shape, dtype)

    def upload_constant(self, array: np.ndarray) -> Array:
        """Return `array` on this device, synchronized so that any thread can read it."""
        resident = self.xp.asarray(array)
        self.synchronize()
        return resident

    def start_download(self, array: Array) -> np.ndarray:
        """Return a host array that has the values of `array` after the next synchronization."""
        return array

    def download_arrays(self, *device_arrays: Array) -> list[np.ndarray]:
        """Return `device_arrays` on the host, with one synchronization for all of them."""
        host_arrays = list(map(self.start_download, device_arrays))
        self.synchronize()
        return host_arrays

    def copy_array(self, values: Array) -> Array:
        """Return a C-contiguous float32 copy on this device, private to the calling task."""
        return np.array(values, np.float32, order="C")

    def copy_into(self, target: Array, values: Array) -> None:
        """Copy `values` from this device into `target`, which is on this device or the host."""
        target[...] = values

    def synchronize(self) -> None:
        """Wait for all operations that this thread has queued."""

    def run_task(self, task_function: Callable[[Any], Result], partition: Any) -> Result:
        """Return `task_function(partition)`, synchronized so that any thread can read it."""
        return task_function(partition)

    def get_available_memory(self, host_budget: int) -> int:
        """Return the bytes available for arrays on this device."""
        return host_budget

    def apply_to_rows(
        self, method: Callable[[RowArrays], RowArrays], inputs: RowArrays
    ) -> RowArrays:
        """Run `method` on this device, and return its outputs on the device of `inputs`."""
        return method(inputs)


@lru_cache(maxsize=8)
def _get_idle_streams(cupy: ModuleType, device: int) -> list[Any]:
    """Return the process-wide stream pool. CuPy reuses freed memory only on the same stream."""
    return []


class Gpu(Device):
    """A CUDA device. Each running task has its own stream, so copying overlaps computing."""

    def __init__(self, cupy: ModuleType) -> None:
        self.xp = cupy
        self._index = cupy.cuda.runtime.getDevice()
        properties = cupy.cuda.runtime.getDeviceProperties(self._index)
        self.name = f"the GPU ({properties['name'].decode()})"
        self._max_batch_rows = 2**31

    def allocate_host_buffer(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        count = int(np.prod(shape))
        pinned = self.xp.cuda.alloc_pinned_memory(max(count, 1) * np.dtype(dtype).itemsize)
        return np.frombuffer(pinned, dtype, count).reshape(shape)

    def start_download(self, array: Array) -> np.ndarray:
        return array.get(out=self.allocate_host_buffer(array.shape, array.dtype), blocking=False)

    def copy_array(self, values: Array) -> Array:
        if not arrays.is_on_host(values):
            return self.xp.array(values, np.float32, order="C")
        if abs(values.strides[0]) < abs(values.strides[1]):  # the GPU transposes far faster
            return self.xp.ascontiguousarray(self.copy_array(values.T).T)
        pinned = self.allocate_host_buffer(values.shape, np.float32)
        pinned[...] = values
        return self.xp.asarray(pinned)

    def copy_into(self, target: Array, values: Array) -> None:
        if arrays.is_on_host(target):
            values = values.get(out=self.allocate_host_buffer(values.shape, values.dtype))
        target[...] = values

    def synchronize(self) -> None:
        self.xp.cuda.get_current_stream().synchronize()

    @contextmanager
    def _acquire_stream(self) -> Iterator[None]:
        idle_streams = _get_idle_streams(self.xp, self._index)
        try:
            stream = idle_streams.pop()
        except IndexError:
            stream = self.xp.cuda.Stream(non_blocking=True)
        try:
            with stream:
                yield
        finally:
            stream.synchronize()
            idle_streams.append(stream)

    def run_task(self, task_function: Callable[[Any], Result], partition: Any) -> Result:
        with self.xp.cuda.Device(self._index), self._acquire_stream():
            return task_function(partition)

    def get_available_memory(self, host_budget: int) -> int:
        return self.xp.cuda.runtime.memGetInfo()[0] + self.xp.get_default_memory_pool().free_bytes()

    def apply_to_rows(
        self, method: Callable[[RowArrays], RowArrays], inputs: RowArrays
    ) -> RowArrays:
        first_input = next(iter(inputs.values()))
        row_count, is_host_input = len(first_input), arrays.is_on_host(first_input)
        allocate = self.allocate_host_buffer if is_host_input else self.xp.empty
        outputs: RowArrays = {}
        start = 0
        while start < row_count:
            rows = slice(start, min(start + self._max_batch_rows, row_count))
            try:
                batch = {name: self.xp.asarray(array[rows]) for name, array in inputs.items()}
                for name, result in method(batch).items():
                    if name not in outputs:
                        outputs[name] = allocate((row_count, *result.shape[1:]), result.dtype)
                    if is_host_input:
                        result.get(out=outputs[name][rows], blocking=False)
                    else:
                        outputs[name][rows] = result
                start = rows.stop
            except self.xp.cuda.memory.OutOfMemoryError as error:
                self._shrink_batches(rows.stop - rows.start, error)
        if is_host_input:
            self.synchronize()
        return outputs

    def _shrink_batches(self, row_count: int, error: Exception) -> None:
        if row_count == 1:
            raise GpumethError(
                f"There is too little free memory on {self.name} for one array. "
                "Free some, lower --workers, or use --device cpu."
            ) from error
        self._max_batch_rows = row_count // 2


def get_driver_cuda_version() -> tuple[int, int] | None:
    """Return the newest CUDA version that the NVIDIA driver supports, or None without a driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def is_driver_installed() -> bool:
    """Check for the driver without importing CuPy, which takes most of a second."""
    return get_driver_cuda_version() is not None


def open_gpu() -> Gpu | str:
    """Return a GPU that has compiled and run a kernel, or the reason that none is usable."""
    if not is_driver_installed():
        return "no NVIDIA driver is installed"
    try:
        cupy = arrays.load_cupy()
        float((cupy.ones(2) + 1).sum())
        return Gpu(cupy)
    except ImportError:
        return "CuPy is not installed; add gpumeth's cuda12 or cuda13 extra"
    except Exception as error:  # CuPy's driver, runtime and compiler errors share no other base
        return f"CuPy reports: {error}"


def select_device(device_name: str) -> Device:
    device_name = validate_choice("--device", device_name, ("auto", "cpu", "gpu"))
    if device_name == "cpu":
        return Device()
    gpu = open_gpu()
    if isinstance(gpu, Gpu):
        return gpu
    if device_name == "gpu":
        raise GpumethError(f"--device gpu needs a working GPU, but {gpu}. Use --device cpu.")
    return Device(f"the CPU (no GPU: {gpu})")
