"""Errors that name the op, say what it got and point at the user's line."""

import os
import site
import sys
import sysconfig
import warnings
from types import FrameType
from typing import NamedTuple, TypeVar

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep

E = TypeVar("E", bound=Exception)


class Source(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class OutOfRangeError(IndexError, RuntimeError):
    """An index outside its axis. PyTorch raises either base class, depending on the op."""


class MixedDevicesError(RuntimeError):
    """An op got tensors of several devices."""


class PerformanceWarning(UserWarning):
    """`jit` has left something uncompiled. The message gives the cause and the way out."""


_own_folders: tuple[str, ...] = (PACKAGE_FOLDER,)
# Python's own modules, some of which are frozen into the interpreter, and all that is installed.
_LIBRARY_FOLDERS = (
    "<frozen ",
    *[os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "purelib", "platlib", "scripts")],
    *[os.path.join(folder, "") for folder in (*site.getsitepackages(), site.getusersitepackages())],
)


def skip_frames_in(folder: str) -> None:
    """Count the code in a folder as part of this package, and so never as the user's line."""
    global _own_folders
    _own_folders += (folder + os.sep,)


def user_line() -> Source | None:
    """The innermost line on the stack that is in no library.

    If the user's program is itself installed there is none, and then it is the innermost line outside this package.
    """
    frame: FrameType | None = sys._getframe(1)
    installed = None
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(_own_folders):
            if not file.startswith(_LIBRARY_FOLDERS):
                return Source(file, frame.f_lineno)
            if installed is None and not file.endswith("contextlib.py"):
                installed = Source(file, frame.f_lineno)
        frame = frame.f_back
    return installed


def error(kind: type[E], op: str, message: str, source: Source | None = None) -> E:
    """The exception to raise for bad input to `op`, located at `source` or else at the calling user line.

    Its attribute `source` has that place, by which the caller of a program can tell which node has failed.
    """
    source = source or user_line()
    return located(kind(f"{op}: {message}" + (f"\n  at {source}" if source else "")), source)


def located(failure: E, source: Source | None) -> E:
    vars(failure)["source"] = source
    return failure


def warn(op: str, message: str, kind: type[Warning] = UserWarning) -> None:
    """Warn at the user's line, however deep in this package the caller is."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"{op}: {message}", kind, stacklevel=level)
