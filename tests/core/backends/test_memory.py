"""The pool of memory."""

import anfold
from anfold._core.runtime import memory


def test_a_large_request_borrows_a_free_block_of_up_to_twice_its_size():
    memory.pool.release()
    size = 3 * memory.LARGE_BLOCK
    address = memory.PooledBuffer(size).address
    assert memory.PooledBuffer(size * 2 // 3).address == address
    assert memory.PooledBuffer(size // 3).address != address
    assert memory.PooledBuffer(size).address == address


def test_a_large_block_grows_to_twice_its_size():
    memory.pool.release()
    size, held = memory.LARGE_BLOCK, memory.pool.held_bytes
    address = memory.PooledBuffer(size).address
    assert memory.PooledBuffer(2 * size).address == address and memory.pool.held_bytes == held + 2 * size
    larger = memory.PooledBuffer(3 * size)
    assert larger.address != address and len(larger.block) > 3 * size


def test_a_block_keeps_its_capacity_when_a_step_claims_it(monkeypatch):
    monkeypatch.setattr(memory, "SMALL_BLOCK", 1024)
    monkeypatch.setattr(memory, "LARGE_BLOCK", 1024)
    memory.pool.release()
    source = anfold.ones(1000).exp()
    memory.PooledBuffer(6000)
    state = source.exp()
    kept = state._storage.value
    anfold.jit(lambda: state.add_(1))()
    assert kept.buffer is not state._storage.value.buffer
    assert (state._storage.value.buffer.capacity, kept.buffer.capacity) == (6144, 4096)


def test_a_request_takes_the_smallest_free_block_that_holds_it():
    memory.pool.release()
    buffers = [memory.PooledBuffer(memory.SMALL_BLOCK * eighths // 8) for eighths in (9, 12, 15)]
    addresses, held = [buffer.address for buffer in buffers], memory.pool.held_bytes
    del buffers
    taken = [memory.PooledBuffer(memory.SMALL_BLOCK * 10 // 8) for _ in range(3)]
    assert [buffer.address for buffer in taken[:2]] == addresses[1:] and taken[2].address not in addresses
    assert memory.pool.held_bytes == held + taken[2].capacity
