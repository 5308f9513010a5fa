"""Compiles LLVM IR, through the cache on disk, and loads it into this process."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.resources
import itertools
import os
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import llvmlite.binding as llvm

from anfold._core.backends.cpu.arguments import ENTRY
from anfold._core.backends.cpu.builder import Module
from anfold._core.backends.cpu.exchange import generate_exchange
from anfold._core.backends.cpu.kernels import Exchange, Multiply, Pack, SharedSort, TileMultiply, TilePack, Transpose
from anfold._core.backends.cpu.multiply import generate_multiply
from anfold._core.backends.cpu.nests import generate_nest
from anfold._core.backends.cpu.pack import generate_pack
from anfold._core.backends.cpu.scheduler import generate_branch, generate_repeat
from anfold._core.backends.cpu.shared_sort import generate_shared_sort
from anfold._core.backends.cpu.sort import generate_sort
from anfold._core.backends.cpu.target import Processor, host
from anfold._core.backends.cpu.tile_multiply import generate_tile_multiply
from anfold._core.backends.cpu.tile_pack import generate_tile_pack
from anfold._core.backends.cpu.transpose import generate_transpose
from anfold._core.loops.kernels import Kernel, Nest, Repeat, Sort
from anfold._core.runtime import kernel_cache
from anfold._core.runtime.memory import trim_heap
from anfold._core.support.counters import counters
from anfold._core.support.lru import LruCache
from anfold._core.support.settings import settings
from anfold._core.support.threads import map_in_threads

T = TypeVar("T")

MOST_COMPILERS = 8  # threads; more gain nothing, since writing and parsing the IR hold the GIL or llvmlite's lock
GENERATING_FOLDERS = ("backends/cpu", "communication", "loops", "ir")  # all the source that decides a kernel's code


def _generators_digest() -> str:
    core = importlib.resources.files("anfold._core")
    files = [file for folder in GENERATING_FOLDERS for file in core.joinpath(folder).iterdir() if file.is_file()]
    contents = [file.read_bytes() for file in sorted(files, key=str)]
    return hashlib.sha256(b"".join(contents)).hexdigest()


_GENERATORS = _generators_digest()  # taken now, since an upgrade may replace the files while this process runs

compilation_lock = threading.RLock()  # held over a fork too, so that no child starts in the middle of a compilation
os.register_at_fork(
    before=compilation_lock.acquire, after_in_parent=compilation_lock.release, after_in_child=compilation_lock.release
)
_library_numbers = itertools.count()  # LLJIT refuses a library's name a second time, even after it is unloaded
_kernels: LruCache["Library"] = LruCache(4096)  # eviction unloads a kernel only once no program holds it


class Library:
    """Machine code, which stays loaded for as long as this object lives."""

    def __init__(self, objects: Sequence[bytes], exports: list[str]) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for name in exports:
            builder.export_symbol(name)
        with compilation_lock:
            self._tracker = builder.link(_loader(), f"library{next(_library_numbers)}")
        self.addresses: list[int] = [self._tracker[name] for name in exports]


def load_modules(subjects: Sequence[T], write: Callable[[T], Module], exports: list[str]) -> list[Library]:
    """The code that `write` gives for each subject, whose `repr` must say all that this code depends on.

    Only those that are not in the cache are written, and they are compiled side by side while the next are.
    """
    keys = [
        kernel_cache.key_for(repr(subject), _GENERATORS, repr(host), str(llvm.llvm_version_info))
        for subject in subjects
    ]
    with compilation_lock:
        objects = {key: pickle.loads(entry) for key in keys if (entry := kernel_cache.load(key))}
        counters.kernels_loaded += len(objects)
        missing = {key: subject for key, subject in zip(keys, subjects) if key not in objects}
        parts = ((key, text) for key, subject in missing.items() for text in write(subject).parts())
        workers = min(len(missing), settings.threads, MOST_COMPILERS)
        _loader()  # sets LLVM up before several threads use it
        for key, code in map_in_threads(lambda part: (part[0], compile_object(part[1], host)), parts, workers):
            objects.setdefault(key, []).append(code)
        for key in missing:
            kernel_cache.store(key, pickle.dumps(objects[key]))
        counters.kernels_compiled += len(missing)
        if workers > 1:  # each of which has left a heap of its own
            trim_heap()
        return [Library(objects[key], exports) for key in keys]


def keep_forever(owner: object) -> None:
    """Keep `owner` alive even through the interpreter's shutdown, when other threads may still be using it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


@functools.cache
def _idle_machines(processor: Processor) -> list[Any]:
    is_native = processor.triple == host.triple  # setting the other targets up maps much more of the library
    (llvm.initialize_native_target if is_native else llvm.initialize_all_targets)()
    (llvm.initialize_native_asmprinter if is_native else llvm.initialize_all_asmprinters)()
    llvm.initialize_native_asmparser()
    return []


@contextlib.contextmanager
def _target_machine(processor: Processor) -> Iterator[Any]:
    """A target machine that no other thread is using, since LLVM's are not thread-safe."""
    idle = _idle_machines(processor)
    try:
        machine = idle.pop()
    except IndexError:
        target = llvm.Target.from_triple(processor.triple)
        machine = target.create_target_machine(processor.cpu, processor.features, opt=2, reloc="pic", codemodel="small")
    yield machine
    idle.append(machine)


@functools.cache
def _loader() -> Any:
    _idle_machines(host)
    # LLVM's older linker maps an object's code and constants separately, and aborts if they land over 2 GiB apart.
    loader = llvm.create_lljit_compiler(use_jit_link=True)
    keep_forever(loader)
    return loader


@functools.cache
def _passes(processor: Processor) -> tuple[Any, Any]:
    """The generators emit vector code in its final shape, so all that is left is to put variables into registers."""
    manager = llvm.create_new_module_pass_manager()
    manager.add_sroa_pass()
    manager.add_dead_code_elimination_pass()
    return manager, llvm.create_pipeline_tuning_options()


def compile_object(text: str, processor: Processor) -> bytes:
    manager, options = _passes(processor)
    with (
        _target_machine(processor) as machine,
        llvm.create_context() as context,
        llvm.parse_assembly(text, context) as module,
    ):
        module.triple, module.data_layout = processor.triple, str(machine.target_data)
        module.verify()
        manager.run(module, llvm.create_pass_builder(machine, options))
        return _emit_object(machine, module)


def _emit_object(machine: Any, module: Any) -> bytes:
    """`machine.emit_object(module)`, outside the one lock that llvmlite puts round every call.

    Nearly all of the time goes here, and LLVM needs no lock between threads with contexts and machines of their own.
    On two cores, this took a small ResNet's wait with a cold cache from 2.2 s to 1.4 s. llvmlite has no public call
    without the lock, so this uses the private `_cfn`, and a test fails when a release changes it.
    """
    library = llvm.ffi.lib
    with llvm.ffi.OutputString() as message:
        buffer = library.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, message)
        if not buffer:
            raise RuntimeError(str(message))
    try:
        return ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer))
    finally:
        library.LLVMPY_DisposeMemoryBuffer(buffer)


def new_module(processor: Processor) -> Module:
    # Without this, LLVM splits 512-bit vectors in two on processors that have them.
    return Module(f'"min-legal-vector-width"="{8 * processor.vector_bytes}"')


def generate(kernel: Kernel, processor: Processor = host) -> Module:
    module = new_module(processor)
    if isinstance(kernel, Nest):
        generate_nest(module, kernel, processor)
    elif isinstance(kernel, TileMultiply):
        generate_tile_multiply(module, kernel, processor)
    elif isinstance(kernel, TilePack):
        generate_tile_pack(module, kernel, processor)
    elif isinstance(kernel, Multiply):
        generate_multiply(module, kernel, processor)
    elif isinstance(kernel, Pack):
        generate_pack(module, kernel, processor)
    elif isinstance(kernel, Transpose):
        generate_transpose(module, kernel, processor)
    elif isinstance(kernel, Sort):
        generate_sort(module, kernel)
    elif isinstance(kernel, SharedSort):
        generate_shared_sort(module, kernel)
    elif isinstance(kernel, Exchange):
        generate_exchange(module)
    elif isinstance(kernel, Repeat):
        generate_repeat(module)
    else:
        generate_branch(module)
    return module


def load_kernels(kernels: Iterable[Kernel]) -> dict[Kernel, Library]:
    found = {kernel: _kernels.get(kernel) for kernel in dict.fromkeys(kernels)}
    loaded = {kernel: library for kernel, library in found.items() if library}
    if len(loaded) < len(found):
        with compilation_lock:  # another thread may have loaded some meanwhile
            loaded |= {kernel: library for kernel in found if (library := _kernels.get(kernel))}
            missing = [kernel for kernel in found if kernel not in loaded]
            for kernel, library in zip(missing, load_modules(missing, generate, [ENTRY])):
                loaded[kernel] = _kernels.put(kernel, library)
    return loaded
