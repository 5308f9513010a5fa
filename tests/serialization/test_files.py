import argparse
import collections
import errno
import fcntl
import gzip
import io
import json
import math
import os
import pickle
import random
import signal
import subprocess
import sys
import tarfile
import zipfile
import zlib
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
        lambda: {"args": argparse.Namespace(rate=0.1, inner=argparse.Namespace(sizes=(1, 2)))},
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


def zip_of(*names):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "")
    return stream.getvalue()


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
BAD_FILES = {
    "empty": (lambda: b"", "cut short"),
    "cut in the header": (lambda: written_by(anfold.save, anfold.ones(9))[:20], "cut short"),
    "cut in the data": (lambda: written_by(anfold.save, anfold.ones(9))[:-1], "cut short"),
    "header length like a pickle": (lambda: (0x0280).to_bytes(8, "little") + b'{"a"', "cut short"),
    "pickle": (lambda: pickle.dumps({"weight": np.ones(1)}), r"pickle\.load"),
    "cut pytorch": (lambda: written_by(torch.save, {"weight": torch.ones(2)})[:-99], "cut short"),
    "text": (lambda: b"Entry not found", "not a safetensors file"),
    "page": (lambda: b"\n<!DOCTYPE html><html>", "web page"),
    "pointer": (lambda: POINTER.encode(), "git lfs pull"),
    "pointer from Windows": (lambda: POINTER.replace("\n", "\r\n").encode("utf-16"), "git lfs pull"),
    "npz": (lambda: written_by(lambda x, file: np.savez_compressed(file, w=x), [1]), r"\.npz.*numpy\.load"),
    "npy": (lambda: written_by(lambda x, file: np.save(file, x), [1]), r"\.npy.*numpy\.load"),
    "gzip": (lambda: gzip.compress(written_by(anfold.save, 1)), "compressed"),
    "tar": (lambda: tarfile.TarInfo("model.pt").tobuf(), "tar archive"),
    "zip": (lambda: zip_of("model.pt"), r"other files \(model\.pt\)"),
    "script": (lambda: zip_of("m/data.pkl", "m/constants.pkl"), "TorchScript"),
    "config": (lambda: b'{"meta":{"layers": 2}}', "no index of shards"),
    "cut index": (lambda: b'{"weight_map": {"a"', "not valid JSON"),
    "huge header": (lambda: (10**12).to_bytes(8, "little") + b"{}", "over the limit"),
    "newer": (lambda: with_structure("null", "2"), "version 2"),
    "deep": (lambda: with_structure("[" * 200 + "]" * 200), "nested more than 100"),
    "very deep": (lambda: with_structure("[" * 10**6), "cannot be read"),
    "unknown entry": (lambda: with_structure('{"eval": "1"}'), "unknown kind"),
    "missing tensor": (lambda: with_structure('{"numpy": "lost"}'), "lost"),
    "uint32": (lambda: safetensors.numpy.save({"w": np.ones(1, np.uint32)}), "'w'.*uint32"),
    "float8": (lambda: safetensors.torch.save({"w": torch.ones(1).to(torch.float8_e5m2)}), "'w'.*F8_E5M2"),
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
    anfold.save({}, path)
    with pytest.raises(IsADirectoryError, match=r"such as 'state\.safetensors'"):
        anfold.load(path.parent)
    with path.open() as text, pytest.raises(TypeError, match="binary mode"):
        anfold.load(text)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    anfold.save("old", path)
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        anfold.save(loop, path)
    with pytest.raises(TypeError, match=r"at \['model'\] \(Linear\).*state_dict"):
        anfold.save({"model": anfold.nn.Linear(1, 1)}, path)

    def interrupted(arrays, draft, metadata):
        Path(draft).write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(safetensors.numpy, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        anfold.save("new", path)
    assert anfold.load(path) == "old" and os.listdir(path.parent) == [path.name]


def test_saving_and_loading_inside_jit(path):
    @anfold.jit
    def step(x):
        anfold.save({"double": x * 2}, path)
        return anfold.load(path)["double"] + anfold.load(path.with_name("theirs"))[1]

    for number in (1.0, 2.0, 3.0):
        torch.save([x := torch.tensor([[0, number], [0, 0]]), x.t()[1]], path.with_name("theirs"))
        assert step(anfold.full((2,), number)).tolist() == [3 * number, 2 * number]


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


def test_a_flipped_bit_never_loads_as_other_contents(path):
    tied = anfold.arange(4.0)
    state = {"epoch": 37, "w": tied, "tied": tied, "counts": np.array([[1, 2]], np.int8)}
    contents = written_by(anfold.save, state)
    for place in range(len(contents)):
        for bit in (1, 4):
            path.write_bytes(contents[:place] + bytes([contents[place] ^ bit]) + contents[place + 1 :])
            try:
                assert describe(anfold.load(path)) == describe(state), (place, bit)
            except RuntimeError as refusal:
                assert path.name in str(refusal)


def test_the_checksum_is_as_documented():
    """Files with it exist, so it can never change."""
    contents = written_by(anfold.save, {"b": anfold.tensor([1], dtype=anfold.int16), "a": np.array(True)})
    metadata = json.loads(contents[8 : 8 + int.from_bytes(contents[:8], "little")])["__metadata__"]
    covered = metadata["anfold.structure"].encode() + b'["a", "bool", []]\1["b", "int16", [1]]\1\0'
    assert metadata["anfold.checksum"] == f"{zlib.crc32(covered):08x}"


def test_killed_saves_do_not_pile_up(path):
    script = """
import os, signal, sys, anfold
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
anfold.save(anfold.ones(9), sys.argv[1])
"""
    for name in ("first", "second"):
        assert subprocess.run([sys.executable, "-c", script, path.with_name(name)]).returncode == -signal.SIGKILL
        assert len(os.listdir(path.parent)) == 1
    anfold.save(1, path)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_save_leaves_alone_those_that_may_be_under_way(path, monkeypatch, has_locks):
    def flock(*_):
        raise OSError(errno.ENOSYS, "no locks here")

    def save_another_first(*arguments, save_file=safetensors.numpy.save_file):
        monkeypatch.setattr(safetensors.numpy, "save_file", save_file)
        anfold.save("inner", path.with_name("other"))
        save_file(*arguments)

    recent, old = (path.with_name(f".anfold-save-elsewhere-{age}") for age in ("recent", "old"))
    for folder in (recent, old):
        folder.mkdir()
        (folder / "draft").touch()
    os.utime(old / "draft", (0, 0))
    monkeypatch.setattr(fcntl, "flock", fcntl.flock if has_locks else flock)
    monkeypatch.setattr(safetensors.numpy, "save_file", save_another_first)
    anfold.save("outer", path)
    assert anfold.load(path) == "outer" and sorted(os.listdir(path.parent)) == [recent.name, "other", path.name]


@pytest.fixture
def index(tmp_path):
    """As in Hugging Face's cache, the index is a link into another folder."""
    safetensors.torch.save_file({"a": torch.ones(1), "c": torch.zeros(2), "extra": torch.ones(())}, tmp_path / "one")
    torch.save({"b": torch.tensor([7]), "a": torch.tensor([-1.0])}, tmp_path / "two.bin")
    (tmp_path / "blobs").mkdir()
    (link := tmp_path / "model.safetensors.index.json").symlink_to(tmp_path / "blobs" / "f00d")
    return link


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_sharded_model_loads_by_its_index(index, encoding):
    contents = {"metadata": {"total_size": 20}, "weight_map": {"a": "one", "b": "two.bin", "c": "one"}}
    index.write_text("\n" + json.dumps(contents, indent=2), encoding, newline="\r\n")
    with index.open("rb") as stream:
        for state in (anfold.load(index), anfold.load(stream)):
            assert [(k, x.tolist()) for k, x in state.items()] == [("a", [1]), ("b", [7]), ("c", [0, 0]), ("extra", 1)]


@pytest.mark.parametrize(
    ("homes", "cause"),
    [
        ({"a": "one", "b": "lost", "c": "gone"}, "not beside it: 'lost', 'gone'"),
        ({"b": "one"}, "puts 'b' in 'one'"),
        ({"a": "blobs/../one"}, "outside its own folder"),
        ({"a": "pointer"}, "pointer' is a Git LFS pointer"),
        ({"a": "model.safetensors.index.json"}, "is an index of shards"),
    ],
)
def test_a_bad_index_or_shard_is_named_with_the_cause(index, homes, cause):
    index.with_name("pointer").write_text(POINTER)
    index.write_text(json.dumps({"weight_map": homes}))
    with pytest.raises(RuntimeError, match=cause):
        anfold.load(index)


def test_any_byte_but_zero_is_true(path):
    path.write_bytes(with_header({"b": {"dtype": "BOOL", "shape": [3], "data_offsets": [0, 3]}}, b"\0\2\xff"))
    mask = anfold.load(path)["b"]
    assert (mask.tolist(), mask.sum().item()) == ([False, True, True], 2)


def test_views_at_different_computed_places_are_not_taken_for_tied(path):
    extremes = anfold.jit(lambda x: {"high": x[x.argmax()], "low": x[x.argmin()], "again": x[x.argmax()]})
    state = extremes(anfold.tensor([2.0, 8.0, -1.0]))
    anfold.save(state, path)
    assert {name: x.item() for name, x in anfold.load(path).items()} == {"high": 8, "low": -1, "again": 8}
    module = anfold.nn.Module()
    for name, x in state.items():
        module.register_buffer(name, x)
    module.double().high.add_(1)
    assert (module.high.item(), module.low.item(), module.again.item()) == (9, -1, 9)
