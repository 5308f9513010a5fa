import collections
import io
import json
import math
import os
import pickle
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import anfold

DTYPES = ["float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def version_1_state():
    """What version-1.safetensors holds. That file stands for every user's old checkpoints: never write it again."""
    tied = anfold.tensor([[1.5, -2.0], [0.25, 8.0]])
    return {
        "model": {"embedding.weight": tied, "head.weight": tied.detach(), "count": anfold.tensor(3)},
        "dtypes": [anfold.tensor([0, 1, 1]).to(getattr(anfold, name)) for name in DTYPES],
        "leaf": anfold.tensor([1.0], requires_grad=True),
        "empty": anfold.zeros(0, 2),
        "plain": (None, True, 2**70, -0.0, math.inf, "é\n", b"\x00\xff", {1}, frozenset({2}), anfold.bfloat16),
        "keys": {0: anfold.device("cpu"), "0": np.array([1, 2], np.uint32), (1, 2): {}},
    }


def describe(state):
    if isinstance(state, anfold.Tensor):
        return repr((state.dtype, tuple(state.shape), state.tolist(), state.requires_grad))
    if isinstance(state, dict):
        return [(key, describe(value)) for key, value in state.items()]
    return type(state)(map(describe, state)) if isinstance(state, list | tuple) else repr(state)


def test_a_file_of_version_1_still_loads():
    state = anfold.load(Path(__file__).with_name("version-1.safetensors"))
    assert describe(state) == describe(version_1_state())
    state["model"]["head.weight"].zero_()
    assert state["model"]["embedding.weight"].tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize(
    "make",
    [
        version_1_state,
        lambda: anfold.tensor(2.5),
        lambda: {},
        lambda: [(x := anfold.arange(6.0).view(2, 3)), x.t(), x[:, ::2], x[1], x[0], x[0, :1].expand(4)],
        lambda: {"a.b": anfold.ones(1), "a": {"b": anfold.zeros(2)}, "__metadata__": anfold.ones(3), "": math.nan},
        lambda: {"tensor": "x", "dict": [1], "python": random.getstate(), "numpy": np.random.get_state()},
    ],
)
def test_round_trip(path, make):
    state, stream = make(), io.BytesIO()
    anfold.save(state, path)
    anfold.save(state, stream)
    stream.seek(0)
    assert describe(anfold.load(path, "cpu", weights_only=True)) == describe(anfold.load(stream)) == describe(state)
    assert os.listdir(path.parent) == [path.name]


def test_flat_dicts_are_exchanged_with_other_tools(path):
    safetensors.torch.save_file({name: torch.tensor([[0, 1, 1]]).to(getattr(torch, name)) for name in DTYPES}, path)
    ours = anfold.load(path, map_location={"cuda:0": "cpu"})
    assert {name: (x.dtype, x.tolist()) for name, x in ours.items()} == {
        name: (getattr(anfold, name), [[0, 1, 1]]) for name in DTYPES
    }
    anfold.save(collections.OrderedDict(ours, tied=ours["bfloat16"]), path)
    assert {name: x.tolist() for name, x in safetensors.torch.load_file(path).items()} == {
        name: [[0, 1, 1]] for name in [*DTYPES, "tied"]
    }


def with_header(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def with_structure(structure, version="1"):
    return with_header({"__metadata__": {"anfold.version": version, "anfold.structure": structure}})


def written_by(save, state):
    stream = io.BytesIO()
    save(state, stream)
    return stream.getvalue()


BAD_FILES = {
    "empty": (lambda: b"", "cut short"),
    "cut in the header": (lambda: written_by(anfold.save, anfold.ones(9))[:20], "cut short"),
    "cut in the data": (lambda: written_by(anfold.save, anfold.ones(9))[:-1], "cut short"),
    "header length like a pickle": (lambda: (0x0280).to_bytes(8, "little") + b'{"a"', "cut short"),
    "pickle": (lambda: pickle.dumps({"weight": [1.0]}), "pickle.*save_file"),
    "pytorch": (lambda: written_by(torch.save, {"weight": torch.ones(2)}), r"PyTorch \.pt.*save_file"),
    "text": (lambda: b"<html>not found</html>", "not a safetensors file"),
    "huge header": (lambda: (10**12).to_bytes(8, "little") + b"{}", "over the limit"),
    "newer": (lambda: with_structure("null", "2"), "version 2"),
    "deep": (lambda: with_structure("[" * 200 + "]" * 200), "nested more than 100"),
    "very deep": (lambda: with_structure("[" * 10**6), "cannot be read"),
    "unknown entry": (lambda: with_structure('{"eval": "1"}'), "unknown kind"),
    "missing tensor": (lambda: with_structure('{"numpy": "lost"}'), "lost"),
    "uint32": (lambda: safetensors.numpy.save({"w": np.ones(1, np.uint32)}), "'w'.*uint32"),
    "float8": (lambda: safetensors.torch.save({"w": torch.ones(1).to(torch.float8_e5m2)}), "'w'.*F8_E5M2"),
    "boolean": (lambda: with_header({"b": {"dtype": "BOOL", "shape": [1], "data_offsets": [0, 1]}}, b"\2"), "0 and 1"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_with_the_cause(path, name):
    make, cause = BAD_FILES[name]
    path.write_bytes(make())
    with pytest.raises(RuntimeError, match=f"state.safetensors.*{cause}"):
        anfold.load(path)


def test_missing_file_and_folder(path):
    with pytest.raises(FileNotFoundError, match=r"state\.safetensors"):
        anfold.load(path)
    with pytest.raises(RuntimeError, match="does not exist"):
        anfold.save({}, path / "inner")


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    anfold.save("old", path)
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        anfold.save(loop, path)
    with pytest.raises(TypeError, match=r"Linear at \['model'\].*state_dict"):
        anfold.save({"model": anfold.nn.Linear(1, 1)}, path)
    with pytest.raises(RuntimeError, match="save"):
        anfold.jit(lambda x: anfold.save(x, path))(anfold.ones(1))

    def interrupted(arrays, draft, metadata):
        Path(draft).write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(safetensors.numpy, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        anfold.save("new", path)
    assert anfold.load(path) == "old" and os.listdir(path.parent) == [path.name]


def test_saving_keeps_links_and_permissions(path):
    link, ordinary = path.with_name("latest"), path.with_name("ordinary")
    ordinary.touch()
    anfold.save(1, path)
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    anfold.save(2, link)
    assert link.is_symlink() and anfold.load(path) == 2 and path.stat().st_mode & 0o777 == 0o640


TRAINING = """
import sys
import anfold as torch
from anfold import nn
from anfold.utils.data import DataLoader, TensorDataset

mode, seed, start, end = sys.argv[1:]
torch.manual_seed(0)
loader = DataLoader(TensorDataset(torch.randn(12, 5), torch.randint(3, (12,))), batch_size=4, shuffle=True)
torch.manual_seed(int(seed))
model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))
optimizer = torch.optim.AdamW(model.parameters())
parts = dict(model=model, optimizer=optimizer, scheduler=torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 12))

def step(x, y):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()

step = torch.jit(step) if mode == "compiled" else step
if start != "0":
    saved = torch.load(f"first-{start}")
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    torch.set_rng_state(saved["random"])
for epoch in range(int(start), 4):
    for batch in loader:
        step(*batch)
        parts["scheduler"].step()
    state = {name: part.state_dict() for name, part in parts.items()} | {"random": torch.get_rng_state()}
    torch.save(state, f"{end}-{epoch + 1}")
"""


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_training_resumes_bit_for_bit_in_a_new_process(tmp_path, mode):
    for arguments in (["1", "0", "first"], ["2", "2", "resumed"]):
        subprocess.run([sys.executable, "-c", TRAINING, mode, *arguments], cwd=tmp_path, check=True)
    halfway, straight, resumed = (
        describe(anfold.load(tmp_path / name)) for name in ("first-2", "first-4", "resumed-4")
    )
    assert resumed == straight != halfway


def test_a_state_dict_keeps_its_versions(tmp_path):
    state = anfold.nn.Linear(1, 1).state_dict()
    state._metadata[""] = {"version": 7}
    anfold.save({"model": state}, tmp_path / "model")
    assert anfold.load(tmp_path / "model")["model"]._metadata == state._metadata
