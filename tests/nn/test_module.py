import copy
import gc
import pickle
import weakref
from collections import OrderedDict

import pytest
import torch

import anfold
from anfold import nn


def network(fw):
    class Network(fw.nn.Module):
        scale = None  # a default that a parameter hides

        def __init__(self):
            super().__init__()
            self.first = fw.nn.Linear(2, 2)
            self.gain = fw.nn.Parameter(fw.ones(2))
            self.register_buffer("count", fw.zeros(()))
            self.scratch = fw.nn.Buffer(fw.zeros(2), persistent=False)
            self.register_parameter("absent", None)
            self.stack = fw.nn.ModuleList([fw.nn.BatchNorm1d(2), self.first, fw.nn.ReLU(), fw.nn.ReLU()])
            self.heads = fw.nn.ModuleDict({"b": fw.nn.Linear(2, 2), "a": fw.nn.Tanh()})
            self.heads["b"].weight = self.first.weight
            self.extras = fw.nn.ParameterList([fw.ones(1), fw.ones(2)])
            self.named = fw.nn.ParameterDict({"z": fw.ones(1), "y": fw.ones(2)})

    return Network()


def values(model):
    return {key: x.tolist() for key, x in model.state_dict().items()}


@pytest.mark.parametrize(
    "walk",
    [
        lambda m: m.named_parameters(),
        lambda m: m.named_parameters("root", False),
        lambda m: m.named_parameters(remove_duplicate=False),
        lambda m: m.named_buffers(),
        lambda m: m.named_children(),
        lambda m: m.named_modules(),
        lambda m: m.named_modules(remove_duplicate=False),
        lambda m: m.state_dict(prefix="model.").items(),
        lambda m: m._modules.items(),
    ],
)
def test_walks_give_pytorchs_names_in_its_order(walk):
    assert [name for name, _ in walk(network(anfold))] == [name for name, _ in walk(network(torch))]


def test_printing():
    ours, theirs = (network(fw) for fw in (anfold, torch))
    assert repr(ours).split("(extras)")[0] == repr(theirs).split("(extras)")[0]
    assert "(1): Parameter containing: [anfold.float32 of size 2]" in repr(ours.extras)
    assert repr(ours.gain).startswith("Parameter containing:\ntensor([1., 1.]")


def test_assignment_and_deletion():
    model = network(anfold)
    with pytest.raises(TypeError, match="cannot assign Tensor to 'gain'"):
        model.gain = anfold.ones(2)
    with pytest.raises(TypeError, match="'first'"):
        model.first = 3
    with pytest.raises(KeyError, match="already exists"):
        model.register_buffer("gain", anfold.ones(2))
    with pytest.raises(KeyError, match="dot"):
        model.add_module("a.b", nn.ReLU())
    model.scale, model.count, model.scratch = nn.Parameter(anfold.ones(1)), nn.ReLU(), anfold.ones(2)
    model._modules["first"] = replacement = nn.Tanh()
    del model.gain
    assert [key for key in model.state_dict() if "." not in key] == ["scale"]
    assert model.first is replacement and not hasattr(model, "gain") and model.count in model.children()


def test_members_by_dotted_name():
    model = network(anfold)
    assert model.get_submodule("heads.a") is model.heads.a and model.get_submodule("") is model
    assert model.get_parameter("stack.1.bias") is model.first.bias
    assert model.get_buffer("stack.0.running_var") is model.stack[0].running_var
    model.set_submodule("stack.2", nn.Tanh())
    assert isinstance(model.stack[2], nn.Tanh)
    with pytest.raises(AttributeError, match="'gain'"):
        model.get_submodule("gain")


def test_modes_and_gradients():
    model = network(anfold).eval()
    assert not any(module.training for module in model.modules()) and model.train().stack[0].training
    model.gain.sum().backward()
    model.zero_grad(set_to_none=False)
    assert model.gain.grad.tolist() == [0, 0]
    model.zero_grad()
    assert model.gain.grad is None
    assert not any(p.requires_grad for p in model.requires_grad_(False).parameters())


def test_conversion_keeps_parameters_and_integers():
    model = network(anfold)
    gain = model.gain
    gain.sum().backward()
    assert model.to("cpu", anfold.float64) is model and model.gain is gain and isinstance(gain, nn.Parameter)
    assert {gain.dtype, gain.grad.dtype, model.count.dtype} == {anfold.float64}
    assert model.stack[0].num_batches_tracked.dtype is anfold.int64
    (gain * 2).sum().backward()
    assert gain.grad.tolist() == [3, 3]
    assert model.to(anfold.ones(1).half()).gain.dtype is anfold.float16
    assert model.to(dtype=anfold.float32).gain.dtype is anfold.float32
    with pytest.raises(TypeError, match="floating point"):
        model.to(anfold.int32)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_independent_and_keep_ties(clone):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2), nn.Dropout(0.1)).eval()
    model[2].weight = model[0].weight
    model.extras = nn.ModuleDict({"p": nn.ParameterList([anfold.ones(1)])})
    twin = clone(model)
    assert repr(twin) == repr(model) and values(twin) == values(model) and not twin[1].training
    assert (
        twin[2].weight is twin[0].weight and isinstance(twin[0].weight, nn.Parameter) and twin[0].weight.requires_grad
    )
    nn.init.zeros_(twin[0].weight)
    assert values(twin) != values(model)


def test_a_shallow_copy_registers_for_itself():
    model = nn.Linear(2, 2)
    twin = copy.copy(model)
    twin.extra = nn.ReLU()
    assert twin.weight is model.weight and not list(model.children())
    gains = nn.ParameterList([anfold.ones(1)])
    assert len(copy.copy(gains).append(anfold.ones(1))) == 2 and len(list(gains)) == 1


def test_a_model_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        model = nn.Sequential(nn.Linear(2, 2))
        model(anfold.ones(2)), model.state_dict(), list(model.parameters())
        alive = weakref.ref(model[0].weight)
        del model
        assert alive() is None
    finally:
        gc.enable()


def test_loading_writes_in_place_and_converts():
    model, source = network(anfold), network(anfold).double()
    weight, view = model.first.weight, model.state_dict()["first.weight"]
    assert repr(model.load_state_dict(source.state_dict())) == "<All keys matched successfully>"
    assert model.first.weight is weight and weight.dtype is anfold.float32 and weight.is_leaf
    assert values(model) == values(source) and view.tolist() == weight.tolist()
    model.load_state_dict(source.state_dict(), assign=True)
    assert model.gain.dtype is anfold.float64 and model.gain.requires_grad


def test_a_failed_load_lists_every_fault_and_changes_nothing():
    model, state = network(anfold), network(anfold).state_dict()
    before = values(model)
    del state["gain"], state["stack.0.num_batches_tracked"]
    state.update({"stray": anfold.ones(1), "first.other": anfold.ones(1), "count": 3.0, "named.y": anfold.ones(3)})
    with pytest.raises(RuntimeError) as failure:
        model.load_state_dict(state)
    for part in ('"gain", "stack.0.num_batches_tracked"', '"stray", "first.other"', "count must", "named.y: [3]"):
        assert part in str(failure.value)
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.load_state_dict(state, strict=False)
    assert values(model) == before


def test_loading_part_of_the_state():
    norm = nn.BatchNorm1d(1)
    missing, unexpected = norm.load_state_dict({"bias": anfold.ones(1), "stray": anfold.ones(1)}, strict=False)
    assert (missing, unexpected, norm.bias.item()) == (["weight", "running_mean", "running_var"], ["stray"], 1)


def test_extra_state():
    class Noting(nn.Module):
        def get_extra_state(self):
            return {"note": 1}

        def set_extra_state(self, state):
            self.got = state

    model = nn.Sequential(Noting())
    model.load_state_dict(model.state_dict())
    assert list(model.state_dict()) == ["0._extra_state"] and model[0].got == {"note": 1}


@pytest.mark.parametrize("make", [lambda layers: nn.Sequential(*layers), nn.ModuleList])
def test_sequences_act_as_lists(make):
    expected = [nn.Identity() for _ in range(4)]
    layers, one, two = make(expected), nn.ReLU(), nn.Tanh()
    for each in (layers, expected):
        each.insert(1, one), each.append(two), each.pop(0)
        each[-2] = two
        del each[1:2]
        each += [one]
    assert (
        list(layers) == expected and list(layers[1::2]) == expected[1::2] and list(reversed(layers)) == expected[::-1]
    )
    assert list(layers._modules) == list("01234") and type(layers[:2] + layers[2:]) is type(layers)
    with pytest.raises(IndexError, match="index 5"):
        layers[5]
    with pytest.raises(TypeError, match="function is not a Module"):
        layers.extend([one, nn.functional.relu])
    assert len(layers) == 5


def test_a_slice_of_a_sequential_keeps_the_names():
    model = nn.Sequential(OrderedDict(a=nn.ReLU(), b=nn.Linear(1, 1), c=nn.Tanh()))
    assert list(model[1:].state_dict()) == ["b.weight", "b.bias"] and model[1] is model.b


def test_dicts():
    layers = nn.ModuleDict([("b", nn.ReLU())])
    layers.update({"a": nn.Tanh()})
    assert list(layers.keys()) == ["b", "a"] and "a" in layers and "training" not in layers
    assert isinstance(layers.pop("b"), nn.ReLU) and list(layers.values()) == list(layers.children()) == [layers.a]
    assert layers != nn.ModuleDict(layers) and layers in {layers}
    with pytest.raises(KeyError, match="keys"):
        layers["keys"] = nn.ReLU()


def test_a_compiled_function_sees_changes_to_a_container(jit):
    layers = nn.ModuleList([nn.ReLU()])

    @jit
    def run(x):
        for layer in layers:
            x = layer(x)
        return x

    x = anfold.tensor([-2.0, 9.0])
    assert run(x).tolist() == [0, 9]
    layers.append(nn.ReLU6())
    assert run(x).tolist() == [0, 6]
    layers[1] = nn.Hardtanh()
    assert run(x).tolist() == [0, 1]
    layers[1].max_val = 2.0
    assert run(x).tolist() == [0, 2]


def renaming(fw, calls):
    """A module that saves its weight under another name, and upgrades states from before its version 2."""

    class Renaming(fw.nn.Module):
        _version = 2

        def __init__(self):
            super().__init__()
            self.weight, self.child = fw.nn.Parameter(fw.ones(2)), fw.nn.Linear(1, 1, bias=False)
            fw.nn.init.ones_(self.child.weight)

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[prefix + "gain"] = destination.pop(prefix + "weight") * 3

        def _load_from_state_dict(self, state, prefix, metadata, strict, *lists):
            calls.append((list(state), prefix, dict(metadata), strict))
            state[prefix + "weight"] = state.pop(prefix + "gain")
            if metadata.get("version", 1) < 2:
                state[prefix + "child.weight"] = fw.full((1, 1), 7.0)
            self.weight.data = fw.zeros_like(state[prefix + "weight"])
            super()._load_from_state_dict(state, prefix, metadata, strict, *lists)
            self.total = self.weight.sum().item()

    return fw.nn.Sequential(fw.nn.BatchNorm1d(1), Renaming())


@pytest.mark.parametrize("kind", [lambda state: state, dict])
@pytest.mark.parametrize("assign", [False, True])
def test_overrides_of_saving_and_loading_are_called(kind, assign):
    def outcome(fw):
        calls = []
        model = renaming(fw, calls)
        state = kind(model.state_dict())
        model.load_state_dict(state, assign=assign)
        return list(state), calls, model[1].total, [x.tolist() for x in model.parameters()]

    assert outcome(anfold) == outcome(torch)


def test_a_failed_load_undoes_what_overrides_did():
    model = renaming(anfold, [])
    before, weight = values(model), model[0].weight
    state = {key: x + 1 for key, x in model.state_dict().items()} | {"1.gain": anfold.ones(5), "stray": anfold.ones(1)}
    for assign in (False, True):
        with pytest.raises(RuntimeError, match="stray"):
            model.load_state_dict(state, assign=assign)
        assert values(model) == before and model[0].weight is weight and not hasattr(model[1], "total")


def test_a_subclass_keeps_its_own_private_names():
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self._hooks, self._forget, self._register = [], 0.5, None
            self._hooks.append(self.register_forward_hook(lambda *_: "hooked"))
            self.inner = nn.Identity()

        def forward(self):
            return "plain"

    assert Cell()() == "hooked"
    with pytest.raises(AttributeError, match="through its handle"):
        Cell()._forward_hooks = {}


def tied_model():
    model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 4, bias=False), nn.Linear(3, 4, bias=False))
    model[1].weight, model[2].weight.data = model[0].weight, model[0].weight.data
    model[0].register_buffer("table", anfold.ones(2))
    model[1].register_buffer("table", model[0].table)
    model[2].register_buffer("table", model[0].table, persistent=False)
    return model


@pytest.mark.parametrize("entries", ["shared", "copied", "first only", "second only"])
def test_tensors_loaded_by_assignment_stay_tied(entries):
    model, state = tied_model(), tied_model().state_dict()
    wanted = state["0.weight"].tolist()
    if entries == "copied":
        state = {key: value.clone() for key, value in state.items()}
    state.pop({"first only": "1.weight", "second only": "0.weight"}.get(entries), None)
    model.load_state_dict(state, strict=False, assign=True)
    assert model[1].weight is model[0].weight and model[0].weight.tolist() == wanted
    assert model[0].table is model[1].table is model[2].table


def test_assignment_loses_no_entry_to_a_tie():
    model = tied_model()
    model.load_state_dict(model.state_dict() | {"1.weight": anfold.zeros(4, 3)}, assign=True)
    assert model[0].weight.all() and not model[1].weight.any()


def test_a_change_of_dtype_keeps_every_tie():
    model = tied_model()
    model[0].register_buffer("alias", model[2].weight)
    model.double().cpu()
    assert model[0].table is model[1].table is model[2].table and model[0].table.dtype is anfold.float64
    assert model[1].weight is model[0].weight and model[0].alias is model[2].weight
    model[0].weight.data.fill_(7)
    assert model[2].weight.dtype is anfold.float64 and model[2].weight.eq(7).all()


@pytest.mark.parametrize("member", [torch.nn.Linear(2, 2), torch.nn.Parameter(torch.ones(1)), network(torch)])
def test_a_member_from_pytorch_is_not_passed_over(member):
    model = nn.Linear(2, 2)
    for attach in (
        lambda: setattr(model, "backbone", member),
        lambda: setattr(model, "weight", member),
        lambda: model.add_module("backbone", member),
        lambda: nn.ParameterList([member]),
    ):
        with pytest.raises(TypeError, match=r"PyTorch's \w+, not Anfold's"):
            attach()
    assert not hasattr(model, "backbone")
