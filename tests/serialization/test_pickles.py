"""Pickles outlive the layout of the package: old ones load, and new ones hold only public names.

Run as a script, this file writes the pickle of the installed version. Those that were written must never change.
"""

import pickle
import pickletools
import re
import subprocess
import sys
from pathlib import Path

import pytest

import anfold
from anfold import nn, optim

HERE = Path(__file__).parent
RELEASED = HERE / "version-0.1.0.pickle"
PUBLIC = {re.match(r"[\w.]+", line)[0] for line in (HERE.parent / "public_api.txt").read_text().splitlines()}


def tokens():
    return anfold.arange(24.0).sin().reshape(3, 2, 4)


def train(model, optimizer, scheduler):
    optimizer.zero_grad()
    model(tokens()).square().mean().backward()
    optimizer.step()
    scheduler.step()


def objects():
    """One of each kind of thing that users pickle. Nothing is random, so every version makes the same."""
    matrix = anfold.arange(6.0).reshape(2, 3)
    tagged = nn.Parameter(matrix.clone())
    tagged.tag = "mine"
    model = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 4, 0.0), nn.BatchNorm1d(2), nn.Linear(4, 1))
    recurrent, hooked, linear = nn.LSTM(4, 2), nn.ReLU(), nn.Linear(4, 2)
    hooked.handle = hooked.register_forward_pre_hook(print)
    for parameter in nn.ModuleList([model, recurrent, linear]).parameters():
        parameter.data = anfold.arange(float(parameter.numel())).cos().reshape(parameter.shape)
    optimizer = optim.AdamW(model.parameters(), eps=1e-3)
    training = (model, optimizer, optim.lr_scheduler.StepLR(optimizer, 1))
    train(*training)
    return {
        "tensors": [matrix, matrix.t(), matrix.bfloat16(), matrix > 2, anfold.tensor(7), tagged, nn.Buffer(matrix)],
        "values": [
            *(anfold.int16, anfold.bool, matrix.shape, anfold.device("cuda:1"), anfold.channels_last, anfold.strided),
            *(anfold.finfo(anfold.float16), anfold.iinfo(anfold.int8), anfold.LongTensor, anfold.tanh),
        ],
        "results": [matrix.max(1), matrix.aminmax()],
        "generator": anfold.Generator().manual_seed(5),
        "training": training,
        "state_dicts": [model.state_dict(), optimizer.state_dict()["state"]],
        "recurrent": recurrent,
        "hooked": hooked,
        "jitted": [anfold.jit(linear), anfold.jit(nn.functional.softsign)],
    }


@pytest.fixture(scope="module")
def made():
    return objects()


@pytest.fixture(params=["released", "new"])
def loaded(request, made):
    return pickle.loads(RELEASED.read_bytes() if request.param == "released" else pickle.dumps(made))


def test_data_comes_back(loaded, made):
    assert loaded["values"] == made["values"]
    for kind in ("tensors", "values", "results"):
        assert list(map(type, loaded[kind])) == list(map(type, made[kind]))
    anfold.testing.assert_close(loaded["tensors"], made["tensors"], rtol=0, atol=0, check_stride=True)
    assert [x.requires_grad for x in loaded["tensors"]] == [x.requires_grad for x in made["tensors"]]
    assert loaded["tensors"][-2].tag == "mine"
    for kind in ("results", "state_dicts"):
        anfold.testing.assert_close(loaded[kind], made[kind])
    assert anfold.equal(loaded["generator"].get_state(), made["generator"].get_state())


def test_training_goes_on(loaded):
    fresh = objects()["training"]
    for training in (loaded["training"], fresh):
        train(*training)
    anfold.testing.assert_close(loaded["training"][0].state_dict(), fresh[0].state_dict())
    assert loaded["training"][2].get_last_lr() == fresh[2].get_last_lr()


def test_modules_run(loaded, made, capsys):
    for got, want in zip([loaded["recurrent"], *loaded["jitted"]], [made["recurrent"], *made["jitted"]], strict=True):
        anfold.testing.assert_close(got(tokens()), want(tokens()))
    for printed in (True, False):
        loaded["hooked"](tokens())
        assert bool(capsys.readouterr().out) == printed
        loaded["hooked"].handle.remove()


def test_an_old_pickle_needs_no_import_before_it():
    code = "import pickle, sys; assert len(pickle.load(sys.stdin.buffer)['tensors'][0]) == 2"
    subprocess.run([sys.executable, "-c", code], input=RELEASED.read_bytes(), check=True)


def test_the_name_in_old_pickles_of_gpu_tensors_is_kept():
    assert pickle.loads(b"canfold._core.frontend.copying\nrebuild_on_gpu\n.").keywords == {"device": "cuda"}


def names_in(value):
    """Our globals in a pickle of `value`. From protocol 4 on, each is the two strings before a STACK_GLOBAL."""
    names, strings, memo = set(), [], []
    for opcode, argument, _ in pickletools.genops(pickle.dumps(value, 4)):
        if opcode.name == "MEMOIZE":
            memo.append(strings[-1])
        elif opcode.name != "FRAME":
            if opcode.name == "STACK_GLOBAL":
                names.add(".".join(strings[-2:]))
            strings.append(memo[argument] if opcode.name.endswith("BINGET") else argument)
    return {name for name in names if name.startswith("anfold")}


def test_names_are_found():
    expected = {"anfold.serialization.rebuild_tensor", "anfold.Tensor", "anfold.float32", "anfold.Size"}
    assert names_in([anfold.ones(2), anfold.ones(2).shape]) == expected


def test_new_pickles_hold_only_public_names(made):
    assert not names_in([value for kind, value in made.items() if kind != "jitted"]) - PUBLIC


def test_new_pickles_of_jitted_code_hold_only_public_names(made):
    assert not names_in(made["jitted"]) - PUBLIC


def test_public_functions_and_classes_are_pickled_by_public_names():
    owners = {name: sys.modules.get(name.rpartition(".")[0]) for name in PUBLIC}
    values = [getattr(owner, name.rpartition(".")[2]) for name, owner in owners.items() if owner]
    values += [member for name, member in vars(anfold.Tensor).items() if name[0] != "_"]
    assert not names_in([value for value in values if callable(value) and hasattr(value, "__qualname__")]) - PUBLIC


if __name__ == "__main__":
    with (HERE / f"version-{anfold.__version__}.pickle").open("xb") as file:
        pickle.dump(objects(), file)
