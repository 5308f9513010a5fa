"""Whatever happens to the cache on disk, it costs time and never a wrong answer."""

import ctypes
import os
import re
import stat
from pathlib import Path

import pytest
from robustness.processes import finish, run_python, start_python

from anfold._core.backends.cpu import builder, machine_code
from anfold._core.backends.cpu.builder import I64
from anfold._core.runtime import kernel_cache
from anfold._core.support.counters import counters

USE = """
    import anfold
    x = anfold.arange(6.0).reshape(2, 3)
    assert (x @ x.T + 1).tolist() == [[6, 15], [15, 51]]
    print(anfold.stats()["kernels_compiled"])
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ANFOLD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


def answering(number):
    module = machine_code.new_module(machine_code.host)
    function = module.function("answer", I64, [])
    function.give(function.word(number))
    return module


def compiles(number=7):
    """Whether loading a function that gives `number` had to compile it. Either way, it must give that number."""
    before = counters.kernels_compiled
    (library,) = machine_code.load_modules([number], answering, ["answer"])
    assert ctypes.CFUNCTYPE(ctypes.c_int64)(library.addresses[0])() == number
    return counters.kernels_compiled > before


def test_a_module_that_is_compiled_in_parts_is_one_entry(folder, monkeypatch):
    def counting(number):
        module = machine_code.new_module(machine_code.host)
        inner, outer = module.function("inner", I64, []), module.function("answer", I64, [])
        inner.give(inner.word(number))
        outer.give(outer.call("inner", I64) + 1)
        return module

    monkeypatch.setattr(builder, "PART_LINES", 1)
    assert len([*counting(0).parts()]) == 2
    before = counters.kernels_compiled
    for _ in range(2):  # from LLVM, and then from the cache
        libraries = machine_code.load_modules([3, 5], counting, ["answer"])
        assert [ctypes.CFUNCTYPE(ctypes.c_int64)(each.addresses[0])() for each in libraries] == [4, 6]
        assert counters.kernels_compiled - before == len([*folder.iterdir()]) == 2


def test_processes_that_start_together_leave_a_whole_cache(folder):
    assert sum(int(finish(process)) for process in [start_python(USE) for _ in range(4)]) > 0
    assert run_python(USE) == "0\n"
    assert not list(folder.glob("partial*"))


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda entry, other: b"", id="empty"),
        pytest.param(lambda entry, other: entry[: len(entry) // 2], id="truncated"),
        pytest.param(lambda entry, other: entry + b"\0", id="longer"),
        pytest.param(lambda entry, other: entry[:100] + bytes([entry[100] ^ 1]) + entry[101:], id="one bit"),
        pytest.param(lambda entry, other: other, id="another kernel's"),
    ],
)
def test_a_damaged_entry_is_compiled_again_and_replaced(folder, damage):
    assert compiles(8)
    (other,) = folder.iterdir()
    assert compiles() and not compiles()
    (entry,) = set(folder.iterdir()) - {other}
    entry.write_bytes(damage(entry.read_bytes(), other.read_bytes()))
    assert compiles() and not compiles()


def test_a_folder_in_the_place_of_an_entry(folder):
    assert compiles()
    (entry,) = folder.iterdir()
    entry.unlink()
    entry.mkdir()
    assert compiles() and list(folder.iterdir()) == [entry]
    kernel_cache.clear()


def test_a_cache_that_cannot_be_made(folder):
    folder.parent.write_text("a file")
    assert compiles() and compiles()


def test_a_read_only_cache_is_still_read(folder, monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError

    assert compiles()
    monkeypatch.setattr(kernel_cache.tempfile, "mkstemp", refuse)  # modes would not stop the superuser
    monkeypatch.setattr(os, "utime", refuse)
    assert not compiles() and compiles(8)


def test_a_full_disk_leaves_no_fragments(folder):
    run_python(
        "    import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))" + USE, PYTHONDONTWRITEBYTECODE="1"
    )
    assert not list(folder.iterdir())


def test_code_for_another_processor_or_compiler_is_not_used(folder, monkeypatch):
    assert compiles()
    monkeypatch.setattr(machine_code, "host", machine_code.host._replace(cpu="generic"))
    assert compiles()
    monkeypatch.setattr(machine_code, "host", machine_code.host._replace(features=""))
    assert compiles()
    monkeypatch.setattr(machine_code.llvm, "llvm_version_info", (1, 0, 0))
    assert compiles()
    monkeypatch.setattr(machine_code, "_GENERATORS", "those of another release")
    assert compiles() and not compiles()


def test_the_key_covers_all_source_that_writes_kernels():
    core = Path(machine_code.__file__).parents[2]
    imported = {
        name.replace(".", "/")
        for file in (core / "backends/cpu").glob("*.py")
        if file.stem not in ("autocast", "backend", "host_calls", "ops", "program")  # they write no kernel
        for name in re.findall(r"^from anfold\._core\.(\S+) import", file.read_text(), re.MULTILINE)
    }
    others = {name for name in imported if not name.startswith(machine_code.GENERATING_FOLDERS)}
    assert others == {
        "runtime",
        "runtime/backend",  # for `Twister`, whose addresses a kernel gets only when it runs
        "runtime/memory",
        "support/counters",
        "support/errors",
        "support/lru",
        "support/settings",
        "support/sizes",
        "support/threads",
    }


def test_only_the_user_can_reach_the_cache(folder):
    assert compiles()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600]
    folder.chmod(0o777)
    with pytest.warns(UserWarning, match="other users can write"):
        assert compiles()


def test_the_cache_of_another_user_is_not_trusted(folder, monkeypatch):
    assert compiles()
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    with pytest.warns(UserWarning, match="other users can write"):
        assert compiles()


def test_the_least_recently_used_entries_go_first(folder, monkeypatch):
    monkeypatch.setattr(kernel_cache, "WRITES_PER_TRIM", 1)
    monkeypatch.setattr(kernel_cache, "MOST_BYTES", 3500)
    for number in range(10):
        kernel_cache.store(f"key{number}", bytes(1000))
        os.utime(folder / f"key{number}{kernel_cache.SUFFIX}", (number, number))
        assert kernel_cache.load("key0") == bytes(1000)
    assert {path.stem for path in folder.iterdir()} == {"key0", "key7", "key8", "key9"}
