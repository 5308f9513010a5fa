"""Started collectives, with events in place of MPI's requests."""

import threading
from types import SimpleNamespace

import pytest

from anfold._core.communication.progress import Progress

LIMIT_SECONDS = 60  # only ever reached by a hang


@pytest.fixture
def progress():
    yield (progress := Progress(0.001))
    progress.close()


def rounds(log, name, *events):
    for number, event in enumerate(events):
        log.append(f"{name}{number}")
        yield SimpleNamespace(Test=event.is_set)
    log.append(f"{name} ends")


def test_a_collective_ends_without_its_caller(progress):
    arrived, ended, log = threading.Event(), threading.Event(), []

    def collective():
        yield from rounds(log, "a", arrived, arrived)
        ended.set()

    progress.start("a", collective())
    arrived.set()
    assert ended.wait(LIMIT_SECONDS)
    assert log == ["a0", "a1", "a ends"]


def test_collectives_keep_their_order_and_a_caller_waits_only_for_its_own(progress):
    first, second, log = threading.Event(), threading.Event(), []
    progress.start("a", rounds(log, "a", first))
    progress.start("b", rounds(log, "b", first, second))
    assert not progress.is_done("a") and log == ["a0"]
    first.set()
    assert progress.is_done("a") and log == ["a0", "a ends", "b0", "b1"]
    assert not progress.is_done("b") and not progress.is_done()
    second.set()
    assert progress.is_done("b") and progress.is_done()


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_neither_a_collective_that_was_cut_short_nor_a_later_one_ever_counts_as_done(progress, kind):
    def failing():
        yield SimpleNamespace(Test=lambda: True)
        raise kind

    log = []
    for key, collective in dict(a=rounds(log, "a"), b=failing(), c=rounds(log, "c")).items():
        progress.start(key, collective)
    for key in ("b", "b", "c", None):
        with pytest.raises(kind):
            progress.is_done(key)
    assert log == ["a ends"]
