import pickle

import numpy as np

from gpumeth.engine.buffer_pool import BufferPool
from gpumeth.engine.devices import Device


def test_buffer_is_reused_only_after_its_last_view_is_released():
    pool, device = BufferPool(), Device()
    view = pool.acquire_buffer(device, 100)[:50].reshape(5, 10)
    address = view.ctypes.data
    second_buffer = pool.acquire_buffer(device, 100)
    assert not np.shares_memory(view, second_buffer)
    del view
    assert pool.acquire_buffer(device, 60).ctypes.data == address
    assert len(pool.acquire_buffer(device, 100_000)) == 100_000
    assert len(pickle.dumps(pool)) < 200
