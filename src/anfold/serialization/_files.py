"""Writing checkpoints whole or not at all, and reading them."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from typing import IO, Any, TypeAlias

import safetensors
import safetensors.numpy

from anfold._core.functions import api
from anfold._core.support.errors import error
from anfold.serialization._structure import Decoder, Encoder

FORMAT_VERSION = 1
MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit

_VERSION_KEY, _STRUCTURE_KEY = "anfold.version", "anfold.structure"
_LENGTH_BYTES = 8  # a safetensors file begins with the length of its JSON header
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80")  # PyTorch's zip archives; its older files, and pickles in general
_UNREADABLE_PREFIXES = ("F4", "F6_", "F8_")  # dtypes of safetensors that NumPy has no name for

File: TypeAlias = str | os.PathLike[str] | IO[bytes]


def save(obj: object, f: File) -> None:
    """Write tensors, numbers, strings and nested containers of them to a path or a binary file.

    A path holds either its old contents or all of the new ones, whenever the program stops.
    """
    encoder = Encoder()
    structure = json.dumps(encoder.encode(obj), separators=(",", ":"))
    metadata = {"format": "pt", _VERSION_KEY: str(FORMAT_VERSION), _STRUCTURE_KEY: structure}
    try:
        if not isinstance(f, str | os.PathLike):
            f.write(safetensors.numpy.save(encoder.arrays, metadata))
        elif os.path.exists(f) and not os.path.isfile(f):  # a pipe or a device must not be replaced
            with open(f, "wb") as stream:
                stream.write(safetensors.numpy.save(encoder.arrays, metadata))
        else:
            _replace(f, lambda draft: safetensors.numpy.save_file(encoder.arrays, draft, metadata))
    except safetensors.SafetensorError as cause:
        raise error(RuntimeError, "save", f"cannot write {_name(f)}: {cause}") from None


def _replace(path: str | os.PathLike[str], write: Callable[[str], None]) -> None:
    target = os.path.realpath(path)  # a link keeps pointing at the file
    folder = os.path.dirname(target)
    if not os.path.isdir(folder):
        raise error(RuntimeError, "save", f"cannot write {_name(path)}: the folder {folder} does not exist")
    with tempfile.TemporaryDirectory(prefix=".anfold-save-", dir=folder) as scratch:
        draft = os.path.join(scratch, "draft")
        with open(draft, "xb"):  # shows the permissions that a new file gets, which the library does not follow
            permissions = os.stat(target if os.path.exists(target) else draft).st_mode
        write(draft)
        with open(draft, "rb+") as written:
            os.fsync(written.fileno())
        os.chmod(draft, permissions)
        os.replace(draft, target)


def load(f: File, map_location: Any = None, *, weights_only: bool | None = None) -> Any:
    """Read what `save` wrote, or any safetensors file as a dict of tensors.

    `map_location` is a device for all tensors, or a dict from the names of saved devices to new ones.
    No file can run code, so either value of `weights_only` is as safe as `True`.
    """
    place = _placement(map_location)
    if isinstance(f, str | os.PathLike):
        return _load_path(os.fspath(f), _name(f), place)
    with tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(f, copy)
        copy.flush()
        return _load_path(copy.name, _name(f), place)


def _placement(map_location: Any) -> Callable[[str], Any]:
    if map_location is None or isinstance(map_location, Mapping):
        return lambda saved: (map_location or {}).get(saved, saved.partition(":")[0])  # a process has one GPU
    if callable(map_location):
        raise error(NotImplementedError, "load", "map_location must be a device or a dict, not a function")
    device = api.device(map_location)
    return lambda saved: device


def _load_path(path: str, name: str, place: Callable[[str], Any]) -> Any:
    with open(path, "rb") as file:
        start = file.read(_LENGTH_BYTES + 1)
    try:
        opened: Any = safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as cause:
        raise error(RuntimeError, "load", f"{name} {_diagnose(start, cause)}") from None
    with opened:
        metadata = opened.metadata() or {}
        version = metadata.get(_VERSION_KEY)
        if version not in (None, str(FORMAT_VERSION)):
            message = f"{name} has format version {version}, and this Anfold reads up to {FORMAT_VERSION}. Upgrade it"
            raise error(RuntimeError, "load", message)

        def read(key: str) -> Any:
            if (dtype := opened.get_slice(key).get_dtype()).startswith(_UNREADABLE_PREFIXES):
                raise ValueError(f"the tensor {key!r} has the unsupported dtype {dtype}")
            if dtype == "BF16":
                _ = api.bfloat16.numpy  # the library asks NumPy for it by name
            return opened.get_tensor(key)

        decoder = Decoder(read, place)
        try:
            if version is None:
                return {key: decoder.tensor(key) for key in opened.offset_keys()}
            return decoder.decode(json.loads(metadata.get(_STRUCTURE_KEY, "")))
        except (ValueError, TypeError, RecursionError, safetensors.SafetensorError) as cause:
            raise error(RuntimeError, "load", f"{name} cannot be read: {cause}") from None


def _diagnose(start: bytes, cause: Exception) -> str:
    """Why the library refused a file that begins with these bytes."""
    if start.startswith(_PICKLE_STARTS) and start[_LENGTH_BYTES:] not in (b"{", b""):
        return (
            "is a pickle or a PyTorch .pt file, which could run code when loaded. Convert it where PyTorch is "
            'installed: safetensors.torch.save_file(torch.load("old.pt", weights_only=True), "new.safetensors")'
        )
    if start[_LENGTH_BYTES:] not in (b"{", b""):
        return "is not a safetensors file"
    if (length := int.from_bytes(start[:_LENGTH_BYTES], "little")) > MAX_HEADER_BYTES and start[_LENGTH_BYTES:]:
        return f"has a header of {length:,} bytes, over the limit of {MAX_HEADER_BYTES:,}"
    return f"is cut short or damaged ({cause})"


def _name(f: File) -> str:
    return repr(os.fspath(f) if isinstance(f, str | os.PathLike) else getattr(f, "name", type(f).__name__))
