"""The backends that users can name. A new device is a folder beside these, and one line here."""

from anfold._core.backends.cpu.backend import CpuBackend
from anfold._core.backends.cuda.backend import CudaBackend
from anfold._core.backends.reference.backend import ReferenceBackend
from anfold._core.runtime.backend import Backend

backends: dict[str, Backend] = {}  # by the name of the device


def register(backend: Backend) -> None:
    backend.device.backend = backends[backend.device.name] = backend


register(CpuBackend())
register(CudaBackend())
register(ReferenceBackend())
