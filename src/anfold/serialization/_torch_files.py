"""PyTorch's two file formats. Each holds a pickle, and apart from it the bytes of the storages that it names."""

from __future__ import annotations

import contextlib
import io
import mmap
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anfold.serialization._pickles import ForeignName, unpickle
from anfold.serialization._structure import Placement, Unreadable
from anfold.serialization._torch_objects import ADMITTED, Builder, StorageId

MAGIC = 0x1950A86A20F9469CFC6C  # the first pickle of a file from before PyTorch 1.6

_COUNT_BYTES = 8  # in such a file, each storage begins with the number of its elements
_MOST_EXPANSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}  # PyTorch stores, but people zip files again
_DAMAGE = (
    *(pickle.UnpicklingError, zipfile.BadZipFile, zlib.error, EOFError, OSError, NotImplementedError),
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError),
)
_UNSUPPORTED = {
    "_rebuild_tensor_v3": "8-bit floats or unsigned integers wider than a byte",
    "Complex": "complex numbers",
    "_rebuild_sparse": "sparse tensors",
    "_rebuild_qtensor": "quantised tensors",
    "_rebuild_meta": "tensors on the meta device",
}


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ForeignName as refusal:
        name = str(refusal)
        for sign, feature in _UNSUPPORTED.items():
            if name.startswith("torch.") and sign in name:
                raise Unreadable(f"asks for {name}, and Anfold has no {feature}") from None
        raise Unreadable(
            f"asks for {name}, but only tensors and plain data are read, since anything else could run code. "
            "Where PyTorch is installed, save it again without that object, or a model as its state_dict()"
        ) from None
    except _DAMAGE as cause:
        raise Unreadable(f"is cut short or damaged ({cause})") from None


@_explained()
def read_archive(path: Path, place: Placement) -> Any:
    """The zip format: one folder with `data.pkl`, and `data/KEY` for each storage."""
    with zipfile.ZipFile(path) as archive:
        names, entries = archive.namelist(), archive.infolist()
        folder = _folder_of(names)
        claimed = sum(entry.compress_size for entry in entries)
        if claimed > path.stat().st_size or any(map(_is_impossible, entries)):
            raise ValueError("it states sizes that it cannot hold")

        def contents(name: str, nbytes: int | None = None) -> bytes:
            entry = archive.getinfo(folder + name)
            if nbytes not in (None, entry.file_size):
                raise ValueError(f"{name} should have {nbytes:,} bytes, and has {entry.file_size:,}")
            if not entry.CRC:  # PyTorch can be told to leave checksums out
                del entry.CRC
            return archive.read(entry)

        order = contents("byteorder") if f"{folder}byteorder" in names else b"little"
        tree, _ = unpickle(io.BytesIO(contents("data.pkl")), ADMITTED)
        builder = Builder(lambda each: contents(f"data/{each.key}", each.nbytes), place, order == b"big")
        return builder.build(tree)


def _is_impossible(entry: zipfile.ZipInfo) -> bool:
    if entry.flag_bits & 1 or entry.compress_type not in _MOST_EXPANSION:
        raise Unreadable("is a zip archive that is encrypted, or packed otherwise than by deflate. Unpack it first")
    return entry.file_size > entry.compress_size * _MOST_EXPANSION[entry.compress_type]


def _folder_of(names: list[str]) -> str:
    """The prefix of the names of a PyTorch file's entries."""
    folders = [name.removesuffix("data.pkl") for name in names if name.rpartition("/")[2] == "data.pkl"]
    if len(folders) == 1:
        if f"{folders[0]}constants.pkl" in names:
            raise Unreadable("is a TorchScript program. Where PyTorch is installed, save its state_dict() instead")
        return folders[0]
    if names and all(name.endswith(".npy") for name in names):
        raise Unreadable("is a NumPy .npz archive. Read it with numpy.load, and pass each array to anfold.from_numpy")
    raise Unreadable(f"is a zip archive of other files ({', '.join(names[:3]) or 'none'}). Unpack it first")


@_explained()
def read_legacy(path: Path, place: Placement) -> Any:
    """The older format: pickles of a magic number, a version, the system, the state and the keys of the storages."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as source:
        try:
            magic, _ = unpickle(source, ())
        except ForeignName:
            magic = None
        if magic != MAGIC:
            raise Unreadable("is a pickle that PyTorch's save did not write. If you trust it, use pickle.load")
        _, _, (tree, ids), (keys, _) = (unpickle(source, ADMITTED) for _ in range(4))
        storages = {storage.key: storage for storage in map(StorageId.of, ids)}
        starts, end = {}, source.tell()
        for key in keys:
            count, storage = int.from_bytes(source[end : end + _COUNT_BYTES], "little"), storages[key]
            starts[storage], end = end + _COUNT_BYTES, end + _COUNT_BYTES + storage.nbytes
            if count != storage.size or end > len(source):
                raise ValueError(f"it does not hold the {storage.nbytes:,} bytes of storage {key}")
        return Builder(lambda each: source[starts[each] : starts[each] + each.nbytes], place, False).build(tree)
