"""Safetensors files: ours, with a structure and a checksum in their metadata, and those of other tools."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from anfold._core.ir.dtypes import bfloat16
from anfold.serialization._structure import Decoder, Encoder, Placement, Unreadable

FORMAT_VERSION = 1
MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
LENGTH_BYTES = 8  # a file begins with the length of its JSON header

_VERSION_KEY, _STRUCTURE_KEY, _CHECKSUM_KEY = _OWN_KEYS = "anfold.version", "anfold.structure", "anfold.checksum"
_UNREADABLE_PREFIXES = ("F4", "F6_", "F8_")  # dtypes of safetensors that NumPy has no name for


def encode(state: object) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
    """The arrays and the metadata of the file for `state`."""
    encoder = Encoder()
    structure = json.dumps(encoder.encode(state), separators=(",", ":"))
    own = dict(zip(_OWN_KEYS, (str(FORMAT_VERSION), structure, _checksum(structure, encoder.arrays))))
    return encoder.arrays, {"format": "pt", **own}


def _checksum(structure: str, arrays: Mapping[str, NDArray[Any]]) -> str:
    total = zlib.crc32(structure.encode())
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(json.dumps([name, array.dtype.name, array.shape]).encode(), total)
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"


def read(path: Path, place: Placement) -> Any:
    try:
        with safetensors.safe_open(path, framework="numpy") as opened:
            metadata = opened.metadata() or {}
            _check_version(metadata)
            arrays = {key: _array(opened, key) for key in opened.offset_keys()}
    except safetensors.SafetensorError as cause:
        raise Unreadable(_diagnose(path, cause)) from None
    decoder = Decoder(arrays, place)
    if _VERSION_KEY not in metadata:
        return {key: decoder.tensor(key) for key in list(arrays)}
    structure = metadata[_STRUCTURE_KEY]
    if _CHECKSUM_KEY in metadata and metadata[_CHECKSUM_KEY] != _checksum(structure, arrays):
        raise Unreadable("is damaged: its contents do not match the checksum that they were saved with")
    return decoder.decode(json.loads(structure))


def _check_version(metadata: Mapping[str, str]) -> None:
    if (version := metadata.get(_VERSION_KEY)) not in (None, str(FORMAT_VERSION)):
        raise Unreadable(f"has format version {version}, and this Anfold reads up to {FORMAT_VERSION}. Upgrade it")
    if not metadata.keys().isdisjoint(_OWN_KEYS) and (version is None or _STRUCTURE_KEY not in metadata):
        raise Unreadable("is damaged: a part of its metadata is missing")


def _array(opened: Any, key: str) -> Any:
    if (dtype := opened.get_slice(key).get_dtype()).startswith(_UNREADABLE_PREFIXES):
        raise ValueError(f"the tensor {key!r} has the unsupported dtype {dtype}")
    if dtype == "BF16":
        _ = bfloat16.numpy  # the library asks NumPy for it by name
    return opened.get_tensor(key)


def _diagnose(path: Path, cause: Exception) -> str:
    """Why the library refused a file."""
    with path.open("rb") as file:
        length, first = int.from_bytes(file.read(LENGTH_BYTES), "little"), file.read(1)
    if first not in (b"{", b""):
        return "is not a safetensors file, a PyTorch file or an index of shards"
    if first and length > MAX_HEADER_BYTES:
        return f"has a header of {length:,} bytes, over the limit of {MAX_HEADER_BYTES:,}"
    return f"is cut short or damaged ({cause})"
