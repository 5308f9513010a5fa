"""A model that is split over several files, by the JSON index that names the file of each tensor."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

from anfold.serialization._safetensors import MAX_HEADER_BYTES
from anfold.serialization._structure import Unreadable


def read(index: Path, folder: Path | None, read_shard: Callable[[Path], Any]) -> dict[str, Any]:
    """All tensors of the shards in `folder`, in the index's order. Any that it leaves out come last."""
    homes = _weight_map(index)
    if folder is None:
        raise Unreadable("is an index of shards, which lie beside it. Pass its path")
    files = list(dict.fromkeys(homes.values()))
    if outside := [file for file in files if PurePath(file).is_absolute() or ".." in PurePath(file).parts]:
        raise Unreadable(f"names a shard outside its own folder: {outside[0]!r}")
    if missing := [file for file in files if not (folder / file).is_file()]:
        raise Unreadable(f"names shards that are not beside it: {', '.join(map(repr, missing))}")
    shards = {file: read_shard(folder / file) for file in files}
    state = {}
    for key, file in homes.items():
        if not isinstance(shards[file], dict) or key not in shards[file]:
            raise Unreadable(f"puts {key!r} in {file!r}, which does not hold it. Are they from one download?")
        state[key] = shards[file][key]
    return state | {key: value for shard in shards.values() for key, value in shard.items() if key not in homes}


def _weight_map(index: Path) -> dict[str, str]:
    if index.stat().st_size > MAX_HEADER_BYTES:
        raise Unreadable(f"is JSON, and over the limit of {MAX_HEADER_BYTES:,} bytes for an index of shards")
    try:
        homes = json.loads(index.read_bytes()).get("weight_map")
    except ValueError as cause:
        raise Unreadable(f"is not valid JSON ({cause})") from None
    if not isinstance(homes, dict) or not homes or not all(isinstance(file, str) for file in homes.values()):
        raise Unreadable('is JSON, but no index of shards: it has no "weight_map" from names of tensors to files')
    return homes
