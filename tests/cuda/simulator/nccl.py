"""Simulates NCCL's non-blocking communicators. The ranks exchange files in a folder that the unique id names."""

import atexit
import collections
import ctypes
import shutil
import tempfile
from pathlib import Path

import numpy as np
from nccl.bindings import nccl as real

from simulator.libraries import view
from simulator.signatures import check_call


class Communicator:
    def __init__(self, folder, size, rank):
        self.folder, self.size, self.rank = folder, size, rank
        self.count, self.deferred, self.status = 0, [], real.Result.Success

    def post(self, contents):
        """Gives a function that gives what all ranks have posted, once they have."""
        self.count += 1
        paths = [self.folder / f"{self.count}.{rank}" for rank in range(self.size)]
        draft = self.folder / f"draft.{self.rank}"
        draft.write_bytes(contents)
        draft.rename(paths[self.rank])
        return lambda: all(path.exists() for path in paths) and [path.read_bytes() for path in paths]


class Nccl:
    """`nccl.bindings.nccl`, with its real enumerations and structures. `fault` is None, "stalls" or "fails"."""

    class NCCLError(Exception):
        pass

    def __init__(self, driver):
        self.driver, self.fault = driver, None
        self.calls = collections.Counter()
        self._communicators = {}

    def __getattr__(self, name):
        if not hasattr(type(self), "_" + name):
            assert name.startswith("__") or isinstance(getattr(real, name), type), f"{name} has no simulator"
            return getattr(real, name)

        def call(*arguments):
            self.calls[name] += 1
            check_call(getattr(real, name), arguments, real.get_version)
            return getattr(self, "_" + name)(*arguments)

        return call

    def check_status(self, status):
        if status not in (real.Result.Success, real.Result.InProgress):
            raise self.NCCLError(real.Result(status).name)

    def _get_version(self):
        return 23_000

    def _get_last_error(self, handle):
        return "the connection was lost"

    def _get_unique_id(self):
        folder = tempfile.mkdtemp(prefix="anfold-nccl-")
        atexit.register(shutil.rmtree, folder)
        return real.UniqueId.from_buffer(folder.encode().ljust(128, b"\0"))

    def _comm_init_rank_config(self, size, name, rank, options):
        assert real.Config.from_ptr(options).blocking == 0
        number = self.calls["comm_init_rank_config"]
        own = self._communicators[number] = Communicator(Path(ctypes.string_at(name).decode()), size, rank)
        devices = own.post(bytes([self.driver.device]))

        def has_started():
            found = devices()
            assert not found or len(set(found)) == size, "two ranks share a GPU"
            return found

        own.deferred = [has_started]
        return real.Comm(number)

    def _comm_get_async_error(self, handle):
        """What was asked for is only done here, and not the first time."""
        own = self._communicators[int(handle)]
        if not own.deferred:
            return int(own.status)
        if own.deferred[0]():
            own.deferred.pop()
        return int(real.Result.InProgress)

    def _comm_abort(self, handle):
        del self._communicators[int(handle)]
        self.driver.in_flight = None

    def _start(self, source, target, count, type, handle, stream, combine):
        own, dtype = self._communicators[int(handle)], np.dtype(type.name.lower())
        assert not own.deferred, "the communicator is still in progress"

        def launch():
            arrived = own.post(view(self.driver, source, dtype, [count], [1]).tobytes())

            def finish():
                own.status = real.Result.RemoteError if self.fault == "fails" else own.status
                if parts := not self.fault and arrived():
                    result = combine(np.stack([np.frombuffer(part, dtype) for part in parts]), own).reshape(-1)
                    view(self.driver, target, dtype, result.shape, [1])[:] = result
                return parts

            self.driver.queue(stream, lambda: setattr(self.driver, "in_flight", finish))
            return True

        own.deferred = [launch]

    def _all_gather(self, source, target, count, type, *where):
        self._start(source, target, count, type, *where, lambda parts, own: parts)

    def _broadcast(self, source, target, count, type, root, *where):
        self._start(source, target, count, type, *where, lambda parts, own: parts[root])

    def _all_reduce(self, source, target, count, type, reduction, *where):
        assert reduction == real.RedOp.Sum
        self._start(source, target, count, type, *where, lambda parts, own: parts.sum(0))

    def _reduce_scatter(self, source, target, count, type, reduction, handle, stream):
        assert reduction == real.RedOp.Sum
        size = self._communicators[int(handle)].size
        self._start(
            source,
            target,
            count * size,
            type,
            handle,
            stream,
            lambda parts, own: parts.sum(0).reshape(size, -1)[own.rank],
        )
