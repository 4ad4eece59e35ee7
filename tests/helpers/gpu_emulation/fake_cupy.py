"""A fake CuPy that is backed by NumPy, and rejects the operations that CuPy rejects.

It exposes only the names and arguments of the installed CuPy, never converts implicitly to a host
array, and accepts no host array as an operand.
"""

import inspect
import threading
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import cupy
import numpy as np

# NumPy accepts these almost everywhere, and CuPy's compiled functions do not.
_NUMPY_ONLY_ARGUMENTS = {"where", "initial", "mode", "kind", "like"}
# The host waits for these, because it needs a value or the size of the result.
_SYNCHRONIZING_FUNCTIONS = {
    *("item", "tolist", "nonzero", "flatnonzero", "argwhere", "unique", "bincount"),
}
# The "launches" of kernels and array operations, and the host's "synchronizations".
operation_counts = Counter()


class DeviceArray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, values):
        self._values = np.asarray(values)

    def __array__(self, *args, **kwargs):
        raise TypeError("implicit copy from the device to the host")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        return _call_on_host(getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function, types, args, kwargs):
        if not hasattr(cupy, function.__name__):
            return NotImplemented
        return _call_on_host(function, args, kwargs)

    def get(self, out=None, blocking=True):
        operation_counts["synchronizations"] += blocking or out is None
        if out is None:
            return self._values.copy()
        if (out.shape, out.dtype) != (self.shape, self.dtype) or not out.flags.c_contiguous:
            raise TypeError("`out` must be contiguous, with the array's shape and type")
        out[...] = self._values
        return out

    def __getitem__(self, index):
        index = _unwrap_arrays(index, allow_host=True)
        parts = index if type(index) is tuple else (index,)
        index_arrays = [np.asarray(part) for part in parts if isinstance(part, np.ndarray | list)]
        operation_counts["launches"] += bool(index_arrays)
        operation_counts["synchronizations"] += any(part.dtype == bool for part in index_arrays)
        return _wrap_arrays(self._values[index])

    def __setitem__(self, index, values):
        operation_counts["launches"] += 1
        self._values[_unwrap_arrays(index, allow_host=True)] = _unwrap_arrays(values)

    def __getattr__(self, name):
        if name.startswith("_") or not hasattr(cupy.ndarray, name):
            raise AttributeError(name)
        member = getattr(self._values, name)
        if callable(member):
            return lambda *args, **kwargs: _call_on_host(member, args, kwargs)
        return _wrap_arrays(member)

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __int__(self):
        return int(self.get())

    def __bool__(self):
        return bool(self.get())

    def __float__(self):
        return float(self.get())


def _unwrap_arrays(value, allow_host=False):
    if isinstance(value, DeviceArray):
        return value._values
    if isinstance(value, np.ndarray) and not allow_host:
        raise TypeError("a host array in an operation on the device")
    if type(value) in (tuple, list):
        return type(value)(_unwrap_arrays(item, allow_host) for item in value)
    return value


def _wrap_arrays(value):
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "biufc":
            raise TypeError(f"the device has no arrays of {value.dtype}")
        return DeviceArray(value)
    return tuple(map(_wrap_arrays, value)) if type(value) is tuple else value


def _call_on_host(function, args, kwargs):
    if unsupported := _NUMPY_ONLY_ARGUMENTS & kwargs.keys():
        raise TypeError(f"CuPy does not take {unsupported}")
    args = _unwrap_arrays(args)
    result = function(*args, **{name: _unwrap_arrays(value) for name, value in kwargs.items()})
    _count_operation(function, args, kwargs, result)
    return _wrap_arrays(result)


def _count_operation(function, args, kwargs, result):
    name, owner = function.__name__, getattr(function, "__self__", None)
    source = owner if isinstance(owner, np.ndarray) else args[0] if args else None
    is_view = "out" not in kwargs and all(
        isinstance(array, np.ndarray) and np.may_share_memory(array, source)
        for array in (source, result)
    )
    operation_counts["launches"] += not (is_view or name.startswith("empty"))
    operation_counts["synchronizations"] += name in _SYNCHRONIZING_FUNCTIONS


class FakeCupy:
    """A record of launches and uploads. Uploads of more than `max_rows` run out of memory."""

    def __init__(self, records_launches):
        self.launches = []
        self._records_launches = records_launches
        self.operation_counts = operation_counts
        operation_counts.clear()
        self.uploads = []  # (bytes, from pinned memory, on a non-blocking stream)
        self.max_rows = 2**31
        self.free_bytes = 2**34
        self._pinned_buffers = []
        thread_state = self._thread_state = threading.local()

        class Stream:
            def __init__(self, non_blocking=False):
                self.non_blocking = non_blocking

            def __enter__(self):
                thread_state.stream = self
                return self

            def __exit__(self, *_):
                del thread_state.stream

            def synchronize(self):
                operation_counts["synchronizations"] += 1

        self.cuda = SimpleNamespace(
            Stream=Stream,
            Device=lambda index: nullcontext(),
            get_current_stream=lambda: getattr(thread_state, "stream", Stream()),
            alloc_pinned_memory=self._allocate_pinned,
            memory=SimpleNamespace(OutOfMemoryError=cupy.cuda.memory.OutOfMemoryError),
            runtime=SimpleNamespace(
                memGetInfo=lambda: (self.free_bytes, 2**36),
                getDevice=lambda: 0,
                getDeviceProperties=lambda index: {"name": b"fake-cupy"},
            ),
        )
        assert all(hasattr(cupy.cuda, name) for name in vars(self.cuda))
        assert all(hasattr(cupy.cuda.runtime, name) for name in vars(self.cuda.runtime))

    def get_default_memory_pool(self):
        return SimpleNamespace(free_bytes=lambda: 0)

    def _allocate_pinned(self, size):
        self._pinned_buffers.append(np.full(size, 0xAB, np.uint8))
        return self._pinned_buffers[-1].data

    def asarray(self, values, dtype=None):
        if isinstance(values, DeviceArray):
            return values if dtype is None else values.astype(dtype, copy=False)
        values = np.asarray(values)
        if values.ndim == 2 and len(values) > self.max_rows:
            raise cupy.cuda.memory.OutOfMemoryError(values.nbytes, 0)
        is_pinned = any(np.may_share_memory(values, block) for block in self._pinned_buffers)
        self.uploads.append((values.nbytes, is_pinned, self.cuda.get_current_stream().non_blocking))
        return _wrap_arrays(np.array(values, dtype))

    def __reduce__(self):
        return _get_installed_cupy, ()  # as a module, CuPy is pickled by its name

    def __getattr__(self, name):
        cupy_member, numpy_member = getattr(cupy, name), getattr(np, name)
        if not callable(numpy_member) or isinstance(numpy_member, type):
            return numpy_member

        def call_checked(*args, **kwargs):
            if inspect.isfunction(cupy_member):
                inspect.signature(cupy_member).bind(*args, **kwargs)
            return _call_on_host(numpy_member, args, kwargs)

        return call_checked

    def launch(self, kernel, block_count, arguments):
        """Replace `cuda.launch_kernel`, and run the kernel's CPU implementation."""
        host_arguments = _unwrap_arrays(arguments)
        for argument in host_arguments:
            assert np.isscalar(argument) or argument.flags.c_contiguous, kernel.name
        operation_counts["launches"] += 1
        if self._records_launches:
            copies = [a if np.isscalar(a) else a.copy() for a in host_arguments]
            self.launches.append((kernel, copies))
        kernel.cpu_function(*host_arguments)


def _get_installed_cupy():
    from gpumeth_kernels import arrays

    return arrays.load_cupy()


def install_fake_cupy(monkeypatch, records_launches=True):
    from gpumeth.engine import devices
    from gpumeth_kernels import arrays, cuda

    fake_cupy = FakeCupy(records_launches)
    monkeypatch.setattr(arrays, "load_cupy", lambda: fake_cupy)
    monkeypatch.setattr(cuda, "launch_kernel", fake_cupy.launch)
    monkeypatch.setattr(devices, "is_driver_installed", lambda: True)
    return fake_cupy
