import collections
import contextlib
import itertools
import logging.handlers
import multiprocessing
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import anfold
from anfold.utils import data

multiprocessing.set_start_method("fork", force=True)  # the datasets here hold lambdas, which cannot be pickled

Point = collections.namedtuple("Point", "x y")


def plain(batch):
    if isinstance(batch, anfold.Tensor | torch.Tensor):
        return str(batch.dtype).split(".")[1], batch.tolist()
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    return (type(batch), [plain(entry) for entry in batch]) if isinstance(batch, list | tuple) else batch


def numbers(loader):
    return [batch.tolist() for batch in loader]


class Calls(data.Dataset):
    def __init__(self, function, length=6):
        self.function, self.length = function, length

    def __getitem__(self, index):
        return self.function(index)

    def __len__(self):
        return self.length


@pytest.mark.parametrize(
    "settings",
    [
        {"batch_size": 2},
        {"batch_size": 2, "drop_last": True, "num_workers": 2},
        {"batch_size": None},
        {"batch_size": 3, "sampler": [4, 0, 0, 2]},
        {"batch_sampler": [[1], [3, 2]], "num_workers": 1, "prefetch_factor": 1},
        {"batch_size": 4, "collate_fn": len},
    ],
)
def test_batches_match_pytorch(settings):
    def batches(fw):
        samples = [
            {
                "own": fw.full((2,), n, dtype=fw.float16),
                "foreign": torch.arange(4).view(2, 2).t() + n,
                "array": np.full((1, 2), n, np.float32),
                "numbers": Point(n, (n / 2, n > 1, np.int16(n))),
                "name": str(n),
            }
            for n in range(5)
        ]
        tensors = fw.utils.data.TensorDataset(fw.arange(12.0).view(6, 2), fw.arange(6))
        loaders = [
            fw.utils.data.DataLoader(d, **settings) for d in (samples, fw.utils.data.Subset(tensors, [5, 3, 2, -1, 0]))
        ]
        return [(len(loader), [plain(batch) for batch in loader]) for loader in loaders]

    assert batches(anfold) == batches(torch)


def test_other_libraries_tensors_become_ours():
    assert isinstance(data.default_collate([torch.ones(2), torch.ones(2)]), anfold.Tensor)
    assert isinstance(data.default_convert({"x": torch.ones(2)})["x"], anfold.Tensor)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_shared_among_workers(workers):
    def batches(fw):
        class Stream(fw.utils.data.IterableDataset):
            def __iter__(self):
                info = fw.utils.data.get_worker_info()
                return iter(range(9) if info is None else range(100 * info.id, 100 * info.id + 3 + 4 * info.id))

        loader = fw.utils.data.DataLoader(Stream(), 2, num_workers=workers, persistent_workers=workers > 0)
        return numbers(loader), numbers(loader)

    assert batches(anfold) == batches(torch)


def test_shuffling_follows_the_seed_and_not_the_number_of_workers():
    def epochs(seed, workers):
        anfold.manual_seed(seed)
        loader = data.DataLoader(range(20), 20, shuffle=True, num_workers=workers)
        return numbers(loader) + numbers(loader)

    first, second = epochs(1, 0)
    assert first != second and sorted(first) == sorted(second) == list(range(20))
    assert epochs(1, 2) == [first, second] != epochs(2, 0)


def test_a_generator_of_its_own_leaves_the_default_one_alone():
    before = anfold.get_rng_state().tolist()
    first, second = (
        numbers(data.DataLoader(range(9), 3, shuffle=True, generator=anfold.Generator().manual_seed(5)))
        for _ in range(2)
    )
    assert first == second and anfold.get_rng_state().tolist() == before


def test_workers_draw_different_numbers_in_each_epoch_and_the_same_for_a_seed():
    def draws():
        anfold.manual_seed(0)
        loader = data.DataLoader(Calls(lambda _: (anfold.rand(()), np.random.rand()), 2), num_workers=2)
        return [value.item() for _ in range(2) for batch in loader for value in batch]

    assert len(set(first := draws())) == 8 and draws() == first


def test_samplers_and_splits():
    assert sorted(data.RandomSampler(range(3), num_samples=6)) == [0, 0, 1, 1, 2, 2]
    assert set(data.RandomSampler(range(3), replacement=True, num_samples=99)) == {0, 1, 2}
    assert sorted(data.SubsetRandomSampler([7, 3, 5])) == [3, 5, 7]
    assert set(data.WeightedRandomSampler([0, 1, 0, 2], 99)) == {1, 3}
    parts = data.random_split(range(10), [0.33, 0.33, 0.34])
    assert [len(part) for part in parts] == [4, 3, 3]
    joined = parts[0] + data.ConcatDataset(parts[1:])
    assert sorted(joined) == list(range(10)) and joined[-1] == parts[2][2]


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def fail(exception):
    raise exception


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda index: fail(KeyError("lost")) if index == 3 else index, KeyError, r"(?s)lost.*worker 1.*in fail"),
        (lambda _: fail(Unpicklable("this", "that")), RuntimeError, "Unpicklable: this and that"),
        (lambda _: os._exit(7), RuntimeError, "exited unexpectedly with code 7"),
        (lambda index: np.zeros(index), RuntimeError, "sample 0 has shape"),
    ],
)
def test_a_workers_failure_reaches_the_loop(function, kind, message):
    with pytest.raises(kind, match=message):
        list(data.DataLoader(Calls(function), 2, num_workers=2))
    assert not multiprocessing.active_children()


def test_a_stuck_worker_times_out():
    with pytest.raises(RuntimeError, match="timed out"):
        list(data.DataLoader(Calls(lambda _: threading.Event().wait()), num_workers=1, timeout=0.05))
    assert not multiprocessing.active_children()


def test_leaving_an_epoch_early():
    next(iter(data.DataLoader(range(99), num_workers=2)))
    assert not multiprocessing.active_children()
    loader = data.DataLoader(Calls(lambda index: (index, os.getpid())), num_workers=2, persistent_workers=True)
    first_worker = next(iter(loader))[1].item()
    batches = [(index.item(), worker.item()) for index, worker in loader]
    assert [index for index, _ in batches] == list(range(6)) and batches[0][1] == first_worker
    del loader
    assert not multiprocessing.active_children()


def test_requests_and_batches_larger_than_a_pipe():
    assert [len(b) for b in data.DataLoader(range(600_000), 200_000, num_workers=1, collate_fn=list)] == [200_000] * 3


def test_spawned_workers():
    loader = data.DataLoader(data.TensorDataset(anfold.arange(3)), 2, num_workers=1, multiprocessing_context="spawn")
    assert [x.tolist() for (x,) in loader] == [[0, 1], [2]]


def test_workers_end_with_a_parent_that_dies():
    script = """
import os
from anfold.utils.data import DataLoader
batches = iter(DataLoader(range(99), num_workers=2))
print(next(batches).item(), flush=True)
os._exit(0)
"""
    # The workers share the output pipe, so this returns only once they have ended too.
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60).stdout == b"0\n"


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (ValueError, lambda d, fw: d.DataLoader([1], batch_size=0)),
        (ValueError, lambda d, fw: d.DataLoader([1], shuffle=True, sampler=[0])),
        (ValueError, lambda d, fw: d.DataLoader([1], 2, batch_sampler=[[0]])),
        (ValueError, lambda d, fw: d.DataLoader([], shuffle=True)),
        (
            ValueError,
            lambda d, fw: d.DataLoader(type("Stream", (d.IterableDataset,), {"__iter__": iter})(), 1, True),
        ),
        (ValueError, lambda d, fw: d.DataLoader([1], persistent_workers=True)),
        (ValueError, lambda d, fw: d.random_split(range(5), [2, 2])),
        (AssertionError, lambda d, fw: d.TensorDataset(fw.ones(2), fw.ones(3))),
        (RuntimeError, lambda d, fw: d.default_collate([[1], [1, 2]])),
        (TypeError, lambda d, fw: d.default_collate([None])),
        (TypeError, lambda d, fw: d.default_collate([np.array(["text"])])),
    ],
)
@pytest.mark.parametrize("fw", [anfold, torch])
def test_bad_input(fw, kind, make):
    with pytest.raises(kind):
        make(fw.utils.data, fw)


@pytest.mark.parametrize("name", ["batch_size", "sampler", "drop_last"])
def test_a_setting_that_would_be_ignored_cannot_be_changed(name):
    with pytest.raises(ValueError, match=name):
        setattr(anfold.utils.data.DataLoader(range(4)), name, 2)


def outcomes(loader):
    """Each batch of an epoch, or in its place the kind of error that it raised."""
    batches, seen = iter(loader), []
    while len(seen) < 20:
        try:
            seen.append(next(batches).tolist())
        except StopIteration:
            break
        except (OSError, RuntimeError) as exception:
            seen.append(type(exception))
    return seen


def corrupt(index):
    return fail(OSError("corrupt image")) if index == 3 else index


class Stream(data.IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return self.make()


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_goes_on_after_a_caught_error(workers):
    def epoch(*arguments, **settings):
        return outcomes(data.DataLoader(*arguments, num_workers=workers, **settings))

    assert epoch(Calls(corrupt, 12), 2) == [[0, 1], OSError, [4, 5], [6, 7], [8, 9], [10, 11]]
    assert epoch(Calls(lambda index: index or fail(StopIteration())), 3) == [RuntimeError, [3, 4, 5]]
    faulty_order = Stream(lambda: map(corrupt, range(7)))
    assert epoch(range(7), 2, sampler=faulty_order) == [[0, 1], OSError, [2, 4], [5, 6]]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_goes_on_after_a_caught_error_and_loses_no_other_sample(workers):
    loader = data.DataLoader(Stream(lambda: map(corrupt, range(6))), 2, num_workers=workers)
    assert outcomes(loader) == [[0, 1], OSError, [2, 4], [5]]


def test_a_generator_that_an_error_has_ended_is_reported():
    with pytest.warns(UserWarning, match="ends here"):
        assert outcomes(data.DataLoader(Stream(lambda: (corrupt(n) for n in range(6))), 2)) == [[0, 1], OSError, [2]]


def test_a_dead_worker_never_passes_for_the_end_of_the_epoch():
    assert outcomes(data.DataLoader(Calls(lambda _: os._exit(7)), num_workers=1)) == [RuntimeError] * 20


def test_a_batch_that_timed_out_still_comes():
    released = multiprocessing.Event()
    loader = data.DataLoader(Calls(lambda index: released.wait() * index, 3), num_workers=1, timeout=0.05)
    batches, seen = iter(loader), []
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    released.set()
    while len(seen) < 3:
        with contextlib.suppress(RuntimeError):
            seen.append(next(batches).item())
    assert seen == [0, 1, 2]


def test_workers_draw_different_numbers_from_pytorch_too():
    def draws():
        anfold.manual_seed(0)
        loader = data.DataLoader(Calls(lambda _: torch.rand(()).item(), 4), num_workers=2)
        return [batch.item() for _ in range(3) for batch in loader]

    assert len(set(first := draws())) == 12 and draws() == first


@pytest.mark.parametrize("persistent", [False, True])
def test_what_a_worker_prints_is_not_lost(persistent):
    script = f"""
from anfold.utils.data import DataLoader
loader = DataLoader(range(4), None, num_workers=2, collate_fn=print, persistent_workers={persistent})
list(loader)
"""
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, env=buffered, timeout=60).stdout
    assert sorted(printed.split()) == [b"0", b"1", b"2", b"3"]


def test_what_a_worker_logs_is_not_lost_when_the_epoch_is_left_early(tmp_path):
    logger = logging.Logger("worker")

    def start(_):
        file = (tmp_path / "log").open("w")
        logger.addHandler(logging.handlers.MemoryHandler(99, target=logging.StreamHandler(file)))

    samples = Calls(lambda index: logger.warning("read %d", index) or bytes(1 << 22))  # more than a pipe holds
    next(iter(data.DataLoader(samples, num_workers=1, worker_init_fn=start)))
    assert (tmp_path / "log").read_text().startswith("read 0\n")


@pytest.mark.parametrize(
    "make",
    [
        lambda: data.RandomSampler(range(9), replacement=True, num_samples=10**12),
        lambda: data.RandomSampler(range(9), num_samples=10**12),
        lambda: data.WeightedRandomSampler([1] * 9, 10**12),
    ],
)
def test_an_endless_sampler_draws_as_it_goes_whatever_else_is_drawn(make, monkeypatch):
    monkeypatch.setattr(data.sampler, "ROUND_SIZE", 16)

    def first_indices(between):
        anfold.manual_seed(0)
        return [(between(), index)[1] for index in itertools.islice(make(), 99)]

    indices = first_indices(lambda: None)
    assert set(indices) == set(range(9)) and first_indices(lambda: anfold.rand(1)) == indices
