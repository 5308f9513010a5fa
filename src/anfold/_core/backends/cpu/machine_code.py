"""Compiles LLVM IR, through the cache on disk, and loads it into this process."""

import ctypes
import functools
import itertools
import os
import threading
from typing import Any

import llvmlite.binding as llvm

from anfold._core.backends import kernel_cache
from anfold._core.backends.cpu.arguments import ENTRY
from anfold._core.backends.cpu.builder import Module
from anfold._core.backends.cpu.multiply import generate_multiply
from anfold._core.backends.cpu.nests import generate_nest
from anfold._core.backends.cpu.pack import generate_pack
from anfold._core.backends.cpu.scheduler import generate_branch
from anfold._core.backends.cpu.sort import generate_sort
from anfold._core.backends.cpu.target import Processor, host
from anfold._core.loops.kernels import Kernel, Multiply, Nest, Pack, Sort
from anfold._core.support.counters import counters
from anfold._core.support.lru import LruCache

compilation_lock = threading.RLock()  # held over a fork too, so that no child starts in the middle of a compilation
os.register_at_fork(
    before=compilation_lock.acquire, after_in_parent=compilation_lock.release, after_in_child=compilation_lock.release
)
_library_numbers = itertools.count()  # the loader never takes a name twice
_kernels: LruCache["Library"] = LruCache(4096)  # a program keeps its own kernels loaded whatever happens here


class Library:
    """Machine code, which stays loaded for as long as this object lives."""

    def __init__(self, module: Module, exports: list[str]) -> None:
        text = str(module)
        key = kernel_cache.key_for(text, *host, str(llvm.llvm_version_info))
        with compilation_lock:
            code = kernel_cache.load(key)
            if code is None:
                code = compile_object(text, host)
                kernel_cache.store(key, code)
                counters.kernels_compiled += 1
            else:
                counters.kernels_loaded += 1
            builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
            for name in exports:
                builder.export_symbol(name)
            self._tracker = builder.link(_loader(), f"library{next(_library_numbers)}")
        self.addresses: list[int] = [self._tracker[name] for name in exports]


def keep_forever(owner: object) -> None:
    """Keep `owner` alive even through the interpreter's shutdown, when other threads may still be using it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


@functools.cache
def _target_machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(processor.cpu, processor.features, opt=2, reloc="pic", codemodel="small")


@functools.cache
def _loader() -> Any:
    _target_machine(host)
    loader = llvm.create_lljit_compiler()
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
    machine, (manager, options) = _target_machine(processor), _passes(processor)
    with llvm.parse_assembly(text) as module:
        module.triple, module.data_layout = processor.triple, str(machine.target_data)
        module.verify()
        manager.run(module, llvm.create_pass_builder(machine, options))
        return bytes(machine.emit_object(module))


def new_module(processor: Processor) -> Module:
    # Without this, LLVM splits 512-bit vectors in two on processors that have them.
    return Module(f'"min-legal-vector-width"="{8 * processor.vector_bytes}"')


def generate(kernel: Kernel, processor: Processor = host) -> Module:
    module = new_module(processor)
    if isinstance(kernel, Nest):
        generate_nest(module, kernel, processor)
    elif isinstance(kernel, Multiply):
        generate_multiply(module, kernel, processor)
    elif isinstance(kernel, Pack):
        generate_pack(module, kernel, processor)
    elif isinstance(kernel, Sort):
        generate_sort(module, kernel)
    else:
        generate_branch(module)
    return module


def load_kernel(kernel: Kernel) -> Library:
    return _kernels.get(kernel) or _kernels.put(kernel, Library(generate(kernel), [ENTRY]))
