import argparse
import collections
import io
import os
import pickle
import random
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

import anfold

DTYPES = ["float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"]


@pytest.fixture(params=["zip", "legacy"])
def written(request):
    """Gives the file that PyTorch writes for some state, in each of its formats."""

    def write(state, **options):
        stream = io.BytesIO()
        torch.save(state, stream, _use_new_zipfile_serialization=request.param == "zip", **options)
        return stream.getvalue()

    return write


def load(contents, *arguments):
    return anfold.load(io.BytesIO(contents), *arguments)


def describe(x):
    if isinstance(x, anfold.Tensor | torch.Tensor):
        return describe(x.dtype), tuple(x.shape), x.stride(), x.storage_offset(), x.requires_grad, x.tolist()
    if isinstance(x, dict):
        return type(x), [(key, describe(value)) for key, value in x.items()], getattr(x, "_metadata", None)
    if isinstance(x, list | tuple):
        return type(x).__name__, [describe(entry) for entry in x]
    return repr(x).replace("anfold.", "torch.")


def training_state():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2])
    model(torch.arange(12.0).view(4, 3)).square().sum().backward()
    optimizer.step(), scheduler.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}


def plain_data():
    return {
        "dtypes": [torch.tensor([[0, 1, 1]]).to(getattr(torch, name)) for name in DTYPES],
        "tensors": [torch.tensor(2.5, requires_grad=True), torch.nn.Parameter(torch.ones(2)), torch.zeros(0, 3)],
        "args": argparse.Namespace(rate=0.1, sizes=[1, 2]),
        "python": (None, True, 2**70, -0.0, "é", b"", b"\0\xff", bytearray(b"\xfe"), {1}, frozenset({2}), 1j),
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda", 1), collections.Counter("aab")],
        "numpy": [np.float64(0.9), np.bool_(1), np.arange(6, dtype=">i2").reshape(2, 3).T, np.array(["cat", "dog"])],
        "empty text": [np.str_(""), np.bytes_(b""), np.array(["", ""])],
        "permuted": np.arange(24).reshape(2, 3, 4).transpose(2, 0, 1),
    }


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("make", [training_state, plain_data, lambda: torch.ones(2)])
def test_tensors_and_plain_data_come_back(written, make, protocol):
    state = make()
    assert describe(load(written(state, pickle_protocol=protocol))) == describe(state)


def test_training_resumes_from_a_checkpoint_without_pytorch(tmp_path):
    torch.save(state := training_state(), tmp_path / "run.pt")
    script = """
import sys
sys.modules["torch"] = None
import anfold as fw
model = fw.nn.Sequential(fw.nn.Linear(3, 2), fw.nn.BatchNorm1d(2))
optimizer = fw.optim.AdamW(model.parameters())
parts = dict(model=model, optimizer=optimizer, scheduler=fw.optim.lr_scheduler.MultiStepLR(optimizer, []))
for name, state in fw.load(sys.argv[1]).items():
    parts[name].load_state_dict(state)
parts["scheduler"].step()
print([model[0].weight.tolist(), optimizer.state[model[1].weight]["exp_avg"].tolist(), optimizer.param_groups[0]["lr"]])
"""
    printed = subprocess.run([sys.executable, "-c", script, tmp_path / "run.pt"], stdout=subprocess.PIPE, text=True)
    wanted = [state["model"]["0.weight"].tolist(), state["optimizer"]["state"][2]["exp_avg"].tolist(), 1e-3 * 0.1 * 0.1]
    assert printed.stdout == f"{wanted}\n"


@pytest.mark.parametrize("first", [0, 1, 2])
def test_views_keep_their_strides_and_share_their_storage(written, first):
    x = torch.arange(24.0).view(2, 3, 4)
    views = [
        x,
        x.permute(2, 0, 1),
        x[1],
        x[:, 1:, ::2],
        x[0, 2, 3],
        x[:, :1].expand(5, 2, 3, 4),
        x[1, :, :0],
        x.detach(),
    ]
    views += [x.view(-1).unfold(0, 5, 2), x[0].diagonal(), x.as_strided((3, 1, 4), (2, 9, 3), 1)]
    views.insert(0, views.pop(first))
    loaded = load(written(views))
    assert describe(loaded) == describe(views)
    for each in (loaded, views):
        each[3].mul_(-1)
        each[4].fill_(99)
    assert describe(loaded) == describe(views)


def test_what_was_one_object_is_one_object_and_attributes_are_kept(written):
    weight, table = torch.nn.Parameter(torch.ones(2)), torch.nn.Buffer(torch.zeros(1))
    weight.decays = table.label = "yes"
    a, b, c = load(written([weight, weight, table]))
    assert a is b and a.decays == c.label == "yes"


def rezipped(contents, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    source, stream = zipfile.ZipFile(io.BytesIO(contents)), io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as target:
        for name in source.namelist():
            target.writestr(name, change(name.partition("/")[2], source.read(name)))
    return stream.getvalue()


def zipped(state):
    torch.save(state, stream := io.BytesIO())
    return stream.getvalue()


def test_archives_that_were_written_another_way(request):
    def from_big_endian(name, data):
        return {"byteorder": b"big", "data/0": np.arange(999, dtype=">f4").tobytes()}.get(name, data)

    files = [zipped(x := torch.arange(999.0))]
    files += [rezipped(files[0], compression=zipfile.ZIP_DEFLATED), rezipped(files[0], from_big_endian)]
    torch.serialization.set_crc32_options(False)
    request.addfinalizer(lambda: torch.serialization.set_crc32_options(True))
    for contents in (*files, zipped(x)):
        assert load(contents).tolist() == x.tolist()


@pytest.mark.parametrize("place", ["cpu", anfold.device("cpu"), {"mps:0": "cpu"}, lambda storage, name: storage])
def test_map_location(written, monkeypatch, place):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "mps:0")
    contents = written(torch.ones(2))
    assert load(contents, place).tolist() == [1, 1]
    with pytest.raises(RuntimeError, match=r"'mps:0'.*map_location='cpu'"):
        load(contents)


class Calls:
    """Pickles as a call of `function`."""

    def __init__(self, function, *arguments, state=None):
        self.reduced = function, arguments, state

    def __reduce__(self):
        return self.reduced


def test_no_code_runs(written, tmp_path):
    with pytest.raises(RuntimeError, match=r"asks for posix\.mkdir"):
        load(written({"w": torch.ones(1), "x": Calls(os.mkdir, str(tmp_path / "ran"))}))
    assert not os.listdir(tmp_path)


def strided(offset, shape, strides):
    function, (storage, *_) = torch.ones(4).__reduce_ex__(2)
    return Calls(function, storage, offset, shape, strides, False, collections.OrderedDict())


def circular():
    (loop := []).append(loop)
    return loop


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.nn.Linear(1, 1), r"torch\.nn\.modules\.linear\.Linear.*state_dict"),
        (lambda: torch.ones(1, dtype=torch.complex64), "no complex numbers"),
        (lambda: torch.ones(1).to(torch.float8_e5m2), "no 8-bit floats"),
        (lambda: torch.ones(1).to_sparse(), "no sparse tensors"),
        (lambda: np.array([{}]), "neither numbers nor text"),
        (lambda: collections.OrderedDict, "OrderedDict itself"),
        (circular, "contains itself"),
        (lambda: strided(0, (10**12,), (1,)), "outside its storage"),
        (lambda: strided(4, (), ()), "outside its storage"),
        (lambda: strided(3, (4,), (-1,)), "impossible"),
        (lambda: strided(0, (2**40, 2**40), (0, 0)), "impossible"),
        (lambda: Calls(bytearray, 10**12), "damaged"),
        (lambda: Calls(set, strided(0, (10**12,), (0,))), "container of a Tensor"),
        (lambda: Calls(torch.Size, (1,), state={"numel": 3}), "attributes"),
    ],
)
def test_anything_else_is_refused_with_the_cause(written, make, cause):
    with pytest.raises(RuntimeError, match=cause):
        load(written(make()))


def test_a_size_that_the_file_cannot_hold_is_refused(written):
    def enlarge(data):  # the number of elements, in the storage's id
        return data.replace(b"M\x39\x30", pickle.dumps(10**13, 2)[2:-1], 1)

    contents = written(torch.zeros(12345, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match="10,000,000,000,000 bytes"):
        load(rezipped(contents, lambda _, data: enlarge(data)) if contents.startswith(b"PK") else enlarge(contents))


@pytest.mark.parametrize("program", [b"\x80\x04\x8e" + (10**13).to_bytes(8, "little"), b"\x80\x02Nr\xff\xff\xff\x7f."])
def test_a_length_or_memo_slot_in_the_pickle_takes_no_memory(program):
    for contents in (program, rezipped(zipped(1), lambda name, data: program if name == "data.pkl" else data)):
        with pytest.raises(RuntimeError, match="damaged"):
            load(contents)


def damaged(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 3])):
        place, other, length = rng.randrange(len(data)), rng.randrange(len(data)), rng.randrange(1, 9)
        flipped = [data[place] ^ 1 << rng.randrange(8)]
        changes = [(1, flipped), (1, rng.randbytes(1)), (length, b"\xff" * length), (0, data[other : other + length])]
        count, data[place : place + count] = rng.choice([*changes, (length, b"")])
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.05 else data)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from text with bad escapes
def test_a_damaged_file_loads_or_is_refused_by_name(written, tmp_path):
    """Set ANFOLD_FUZZ_FILES to try more."""
    rng, path, x = random.Random(0), tmp_path / "damaged.pt", torch.arange(6.0).view(2, 3)
    state = [x, x.t()[1:], plain_data(), torch.nn.LayerNorm(2).state_dict()]
    contents, refused, count = written(state), 0, int(os.environ.get("ANFOLD_FUZZ_FILES", 300))
    for number in range(count):
        if contents.startswith(b"PK") and number % 2:  # past the archive's own checksums
            path.write_bytes(rezipped(contents, lambda name, data: damaged(rng, data) if name == "data.pkl" else data))
        else:
            path.write_bytes(damaged(rng, contents))
        try:
            anfold.load(path)
        except RuntimeError as refusal:
            assert "damaged.pt" in str(refusal), number
            refused += 1
    assert refused > count / 2


def test_a_mask_whose_true_is_255_loads(written):
    mask = load(written(torch.tensor([255, 0, 1], dtype=torch.uint8).view(torch.bool)))
    assert (mask.tolist(), mask.sum().item()) == ([True, False, True], 2)


@pytest.mark.parametrize("carrier", ["cpu_tensor", "numpy"])
def test_tensors_of_a_device_without_storages_load(written, carrier):
    class OnTpu:
        def __reduce_ex__(self, protocol):
            data = torch.tensor([1.5, 2.0])
            rebuild = getattr(torch._utils, f"_rebuild_device_tensor_from_{carrier}")
            return rebuild, (data.numpy() if carrier == "numpy" else data, torch.bfloat16, "xla:0", True)

    x = anfold.load(io.BytesIO(written(OnTpu())), "cpu", mmap=True)
    assert (x.tolist(), x.dtype, x.requires_grad, x.is_leaf) == ([1.5, 2], anfold.bfloat16, True, True)
    with pytest.raises(RuntimeError, match=r"'xla:0'.*map_location"):
        load(written(OnTpu()))
