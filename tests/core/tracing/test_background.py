"""Work that a jitted call leaves to the workers is done before anything can see its memory."""

import copy
import ctypes
import io
import os
import pickle
import threading

import numpy as np
import pytest
from robustness.processes import run_python

import anfold as af
from anfold._core.runtime import background

SIDE = 400

pytestmark = pytest.mark.usefixtures("background_workers")


def counter():
    """A tensor, and a long step that adds one to it."""
    state, ones = af.zeros(SIDE, SIDE), af.ones(SIDE, SIDE)

    @af.jit
    def step():
        state.add_(ones @ ones @ ones / SIDE**2)

    return state, step


def saved(x):
    af.save(x, file := io.BytesIO())
    return af.load(io.BytesIO(file.getvalue()))


def in_a_thread(x):
    found = []
    thread = threading.Thread(target=lambda: found.append(x + 0))
    thread.start(), thread.join()
    return found[0]


LOOKS = {
    "an op": lambda x: x * 1,
    "an op in place": lambda x: x.mul_(1),
    "a write to a row": lambda x: x.__setitem__(0, x[1]) or x,
    "a join of many": lambda x: af.cat(x.chunk(8)),
    "numpy": lambda x: af.tensor(x.numpy().copy()),
    "dlpack": lambda x: af.tensor(np.from_dlpack(x).copy()),
    "a list": lambda x: af.tensor(x.tolist()),
    "a copy": copy.deepcopy,
    "a pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "a checkpoint": saved,
    "another device": lambda x: x.to("reference").cpu(),
    "another thread": in_a_thread,
    "another jitted function": af.jit(lambda x: x - 0),
}


@pytest.mark.parametrize("look", LOOKS)
def test_every_way_to_look_waits(look):
    state, step = counter()
    for count in range(1, 4):
        step()
        assert background.unfinished
        assert LOOKS[look](state).unique().tolist() == [count]


def test_steps_in_a_row_write_in_place_and_keep_their_memory():
    state, step = counter()
    step()
    address, held = state._read().address, af.memory_allocated()
    for _ in range(20):
        step()
        af.tensor(np.full((SIDE, SIDE), np.nan, np.float32))  # would land in the arena if that were free
    assert (state._read().address, af.memory_allocated()) == (address, held)
    assert state.unique().tolist() == [21]


def test_a_check_still_fails_in_its_own_call():
    state, step = counter()
    checked = af.jit(lambda index: (state[index * 1] * 1, step())[0])
    checked(af.tensor([0]))
    with pytest.raises(IndexError):
        checked(af.tensor([SIDE]))
    assert state.unique().tolist() == [1]


def test_a_raw_address_ends_it():
    state, step = counter()
    last = ctypes.c_float.from_address(state.data_ptr() + 4 * (SIDE * SIDE - 1))
    step()
    assert not background.unfinished and last.value == 1


def test_threads_with_steps_of_their_own():
    counters = [counter() for _ in range(3)]
    threads = [threading.Thread(target=lambda step=step: [step() for _ in range(15)]) for _, step in counters]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [state.unique().tolist() for state, _ in counters] == [[15]] * 3


def test_a_fork_and_the_exit():
    code = f"""
import os, sys, warnings
sys.path[:0] = [{os.path.dirname(__file__)!r}, {os.path.dirname(os.path.dirname(os.path.dirname(__file__)))!r}]
from test_background import counter
warnings.simplefilter("ignore")
state, step = counter()
step()
if not (child := os.fork()):
    step()
    os._exit(state.unique().tolist() != [2])
assert os.waitpid(child, 0)[1] == 0
step()
"""
    run_python(code, ANFOLD_NUM_THREADS="3")
