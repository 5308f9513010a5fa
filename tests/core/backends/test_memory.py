"""The pool of memory."""

import anfold
from anfold._core.backends import memory


def test_a_large_request_borrows_a_free_block_of_up_to_twice_its_size():
    memory.pool.release()
    size = 3 * memory.LARGE_BLOCK
    address = memory.PooledBuffer(size).address
    assert memory.PooledBuffer(size * 2 // 3).address == address
    assert memory.PooledBuffer(size // 3).address != address
    assert memory.PooledBuffer(size).address == address


def test_a_block_keeps_its_capacity_when_a_step_claims_it(monkeypatch):
    monkeypatch.setattr(memory, "LARGE_BLOCK", 1024)
    memory.pool.release()
    memory.PooledBuffer(6000)
    state = anfold.ones(1000).exp()
    kept = state._cell.value
    anfold.jit(lambda: state.add_(1))()
    assert kept.buffer is not state._cell.value.buffer
    assert {x.buffer.capacity for x in (kept, state._cell.value)} == {4096, 6144}
    for buffer in (kept.buffer, state._cell.value.buffer):
        assert buffer.capacity + memory.ALIGNMENT == len(buffer.block)
