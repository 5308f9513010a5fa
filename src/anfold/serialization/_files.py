"""`save` and `load`, and telling by its first bytes what kind of file one has."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, TypeAlias

import safetensors
import safetensors.numpy

from anfold._core.functions import api
from anfold._core.support.errors import error
from anfold._core.tensor.handle import Tensor
from anfold.serialization import _atomic, _safetensors, _shards, _torch_files
from anfold.serialization._structure import Placement, Unreadable

File: TypeAlias = str | os.PathLike[str] | IO[bytes]

_START_BYTES = 512
_SAFETENSORS = re.compile(rb"(?s).{4}\0{4}\{")  # it goes first, since the header's length can look like anything
_TEXT_MARKS = b"\0\xef\xbb\xbf\xfe\xff"  # what an editor's byte-order mark and UTF-16 add to ASCII
_OTHER_FILES = {
    rb"\Z": "is empty: its download or its writing was cut short",
    rb"version https://git-lfs": "is a Git LFS pointer, not the file it stands for. Fetch that with `git lfs pull`",
    rb"(?i)\s*<(!doctype|html|head|\?xml)": "is a web page, not a checkpoint. Download the raw file that it shows",
    rb"\x93NUMPY": "is a NumPy .npy file. Read it with numpy.load, and pass the array to anfold.from_numpy",
    rb"\x89HDF": "is an HDF5 file, such as Keras writes. Read it with h5py",
    rb"GGUF": "is a GGUF file. Look for the same model as safetensors",
    rb"\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc": "is compressed. Unpack it first",
    rb"(?s).{257}ustar": "is a tar archive. Unpack it first",
}


def save(obj: object, f: File) -> None:
    """Write `obj` to `f`, a path or a binary file, as safetensors with a checksum.

    `obj` holds tensors, numbers, strings and nested containers of them, such as a `state_dict()`. A path holds either
    its old contents or all of the new ones, whenever the program stops.
    """
    arrays, metadata = _safetensors.encode(obj)
    try:
        if not isinstance(f, str | os.PathLike):
            f.write(safetensors.numpy.save(arrays, metadata))
        elif os.path.exists(f) and not os.path.isfile(f):  # a pipe or a device must not be replaced
            with open(f, "wb") as stream:
                stream.write(safetensors.numpy.save(arrays, metadata))
        else:
            target = Path(os.path.realpath(f))  # a link keeps pointing at the file
            if not target.parent.is_dir():
                raise error(RuntimeError, "save", f"cannot write {_name(f)}: the folder {target.parent} does not exist")
            _atomic.replace(target, lambda draft: safetensors.numpy.save_file(arrays, draft, metadata))
    except safetensors.SafetensorError as cause:
        raise error(RuntimeError, "save", f"cannot write {_name(f)}: {cause}") from None


def load(f: File, map_location: Any = None, *, weights_only: bool | None = None, mmap: bool | None = None) -> Any:
    """Read a checkpoint from `f`, a path or a binary file.

    That is what `save` wrote, the tensors and plain data that PyTorch's `save` wrote, or as a dict of tensors any
    safetensors file or the JSON index of a sharded model.

    `map_location` is a device for all tensors, a dict from the names of saved devices to new ones, or a function of a
    CPU tensor and its saved device's name that gives it back on a device. No file can run code, so either value of
    `weights_only` is as safe as `True`. The tensors are always copied from the file, whatever `mmap` says.
    """
    place = _placement(map_location)
    if not isinstance(f, str | os.PathLike):
        if not hasattr(f, "read") or not isinstance(f.read(0), bytes):
            raise error(TypeError, "load", f"expected a path or a file opened in binary mode, got {type(f).__name__}")
        return _load_stream(f, place)
    if os.path.isfile(f):
        return _load_path(Path(f), _name(f), place, Path(f).parent)
    if os.path.isdir(f):
        raise error(IsADirectoryError, "load", f"{_name(f)} is a folder{_advice_for(Path(f))}")
    with open(f, "rb") as stream:  # a pipe, unless it is missing
        return _load_stream(stream, place)


def _advice_for(folder: Path) -> str:
    if (folder / "data.pkl").exists():
        return ", and holds a PyTorch file that was unzipped. Load the original, or zip the folder again"
    patterns = ("*.index.json", "*.safetensors", "*.pt", "*.pth", "pytorch_model*.bin", "*.ckpt")
    found = next(filter(None, (sorted(path.name for path in folder.glob(each)) for each in patterns)), None)
    return f". Pass the path of a file in it, such as {found[0]!r}" if found else ""


def _placement(map_location: Any) -> Placement:
    if not (map_location is None or isinstance(map_location, Mapping) or callable(map_location)):
        device = api.device(map_location)
        return lambda tensor, saved: tensor.to(device)

    def place(tensor: Tensor, saved: str) -> Tensor:
        if callable(map_location) and (placed := map_location(tensor, saved)) is not None:
            return tensor.to(placed.device)
        if isinstance(map_location, Mapping) and saved in map_location:
            return tensor.to(map_location[saved])
        try:
            return tensor.to(saved.partition(":")[0])  # a process has one GPU
        except RuntimeError as cause:
            advice = f"Pass map_location='cpu'\n  {str(cause).splitlines()[0]}"
            raise Unreadable(f"has tensors on {saved!r}, which cannot be used here. {advice}") from None

    return place


def _load_stream(stream: IO[bytes], place: Placement) -> Any:
    origin = getattr(stream, "name", None)
    folder = Path(origin).parent if isinstance(origin, str) and os.path.isfile(origin) else None
    with tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.flush()
        return _load_path(Path(copy.name), _name(stream), place, folder)


def _load_path(path: Path, name: str, place: Placement, folder: Path | None) -> Any:
    """`folder` is where the shards lie, if the file may be an index of them."""
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    text = start.translate(None, _TEXT_MARKS)
    try:
        if not _SAFETENSORS.match(start):
            if start.startswith(b"PK"):
                return _torch_files.read_archive(path, place)
            if start.startswith(b"\x80"):
                return _torch_files.read_legacy(path, place)
            if text.lstrip().startswith(b"{"):
                return _shards.read(path, folder, lambda shard: _load_path(shard, _name(shard), place, None))
            for pattern, diagnosis in _OTHER_FILES.items():
                if re.match(pattern, start) or (text and re.match(pattern, text)):
                    raise Unreadable(diagnosis)
        return _safetensors.read(path, place)
    except Unreadable as cause:
        raise error(RuntimeError, "load", f"{name} {cause}") from None
    except (ValueError, TypeError, RecursionError) as cause:
        raise error(RuntimeError, "load", f"{name} cannot be read: {cause}") from None


def _name(f: File) -> str:
    return repr(os.fspath(f) if isinstance(f, str | os.PathLike) else getattr(f, "name", type(f).__name__))
