"""Compiling and loading kernels, where that leans on the insides of llvmlite or of the address space."""

import threading

import llvmlite.binding as llvm
from robustness.processes import PATIENCE, run_python

from anfold._core.backends.cpu import machine_code
from anfold._core.backends.cpu.target import host


def test_kernels_load_on_both_sides_of_a_large_array():
    """The only free page near the top lies above 3 GiB of data, so a kernel's code and constants could land apart."""
    printed = run_python("""
        import ctypes, mmap, numpy as np, anfold
        x = anfold.ones(64)
        (x + 1).sum().item()
        data, pages = np.empty(3 << 30, np.uint8), []
        while not pages or ctypes.addressof(ctypes.c_char.from_buffer(pages[-1])) > data.ctypes.data:
            pages.append(mmap.mmap(-1, 4096))
        pages[0].close()
        print(round(x.exp()[0].item(), 2))
    """)
    assert printed == "2.72\n"


def test_object_code_is_emitted_outside_llvmlites_lock(monkeypatch):
    """This fails if llvmlite drops or changes the private call that lets kernels compile side by side."""
    text = "define i64 @twice(i64 %x) {\n  %y = add i64 %x, %x\n  ret i64 %y\n}"
    wrapper = llvm.ffi.lib.LLVMPY_TargetMachineEmitToMemory
    emit, others = wrapper._cfn, []

    def emit_beside_another_thread(*arguments):
        other = threading.Thread(target=llvm.get_process_triple, daemon=True)  # which needs the lock
        other.start()
        other.join(PATIENCE / 30)
        others.append(other.is_alive())
        return emit(*arguments)

    with machine_code._target_machine(host) as machine:
        public = machine.emit_object(llvm.parse_assembly(text))
        monkeypatch.setattr(wrapper, "_cfn", emit_beside_another_thread)
        assert machine_code._emit_object(machine, llvm.parse_assembly(text)) == public
    assert others == [False]
