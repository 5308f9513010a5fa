import copy
import pickle

import numpy as np
import pytest
import torch

import anfold


def test_an_array_and_its_tensor_see_each_others_writes():
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    x = anfold.from_numpy(array.T)
    before = x.clone(), x.contiguous(), x + 0
    x[1] += 10
    array[1, 2] = -1
    assert x.tolist() == array.T.tolist() == [[0, 3], [11, 14], [2, -1]]
    assert all(each.tolist() == [[0, 3], [1, 4], [2, 5]] for each in before)


def test_exporting_leaves_other_holders_of_the_value_alone():
    x = anfold.arange(6.0).view(2, 3)
    copies = x.T.contiguous(), x.flip(0), copy.deepcopy(x)
    x.numpy()[:] = 0
    assert not x.any()
    assert [each.sum().item() for each in copies] == [15] * 3


@pytest.mark.parametrize("make", [lambda x: x.T.contiguous(), lambda x: x.T * 1, lambda x: x.flip(1)])
def test_an_export_has_the_logical_strides(make):
    x = make(anfold.arange(6.0).view(2, 3))
    flat = (x if x.is_contiguous() else x.T).view(-1).detach()
    flat.numpy()[1] = 50
    array = x.numpy()
    assert array.strides == tuple(4 * stride for stride in x.stride())
    array *= 2
    assert flat[1].item() == 100


def test_a_jitted_write_reaches_shared_memory(jit):
    array = np.zeros(2, np.float32)
    x = anfold.as_tensor(array)
    step = jit(lambda: x.add_(1))
    step()
    array[0] = 10
    step()
    assert array.tolist() == [11, 2]


def test_backward_uses_the_values_of_its_forward():
    array, w = np.ones(2, np.float32), anfold.ones(2, requires_grad=True)
    loss = (w * anfold.from_numpy(array)).sum()
    array[:] = 5
    loss.backward()
    assert w.grad.tolist() == [1, 1]


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float16", "int64", "bool"])
def test_dlpack_shares_memory_both_ways(name):
    ours, theirs = (fw.zeros(2, 3, dtype=getattr(fw, name)) for fw in (anfold, torch))
    lent, borrowed = torch.from_dlpack(ours.T), anfold.from_dlpack(theirs.T)
    assert (lent.dtype, borrowed.dtype) == (theirs.dtype, ours.dtype)
    lent[2, 0] = borrowed[2, 0] = 1
    assert ours.tolist() == theirs.tolist() == [[0, 0, 1], [0, 0, 0]]


def test_arrays_that_cannot_be_shared():
    array = np.arange(3.0)
    with pytest.raises(ValueError, match="negative strides"):
        anfold.from_numpy(array[::-1])
    assert anfold.as_tensor(array[::-1]).tolist() == [2, 1, 0]
    assert anfold.tensor(array.astype(">f8")).tolist() == [0, 1, 2]
    array.flags.writeable = False
    anfold.from_numpy(array).zero_()
    assert array.tolist() == [0, 1, 2]


@pytest.mark.parametrize("read", [bool, float, anfold.Tensor.tolist, np.asarray, anfold.nonzero, lambda x: x[x > 0]])
def test_reading_a_pending_value(read):
    f = anfold.jit(lambda x: read(x * 2))
    assert repr(f(anfold.ones(1))) == repr(read(anfold.ones(1) * 2)) and len(anfold.explain(f).reads) == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies(duplicate):
    parameter = anfold.nn.Parameter(anfold.tensor([1.5, 2.5], dtype=anfold.bfloat16))
    parameter.note = ["kept"]
    base = anfold.arange(6).view(2, 3)
    first, again, column, shape = duplicate([parameter, parameter, base[:, 1], base.shape])
    assert first is again and type(first) is anfold.nn.Parameter and first.requires_grad and first.is_leaf
    assert (first.tolist(), first.dtype, first.note, shape) == ([1.5, 2.5], anfold.bfloat16, ["kept"], (2, 3))
    assert column.add_(1).tolist() == [2, 5]
    assert base[:, 1].tolist() == [1, 4]


def test_deepcopy_keeps_sharing_and_gradients():
    base = anfold.zeros(2, requires_grad=True)
    base.sum().backward()
    twin, part = copy.deepcopy([base, base.detach()[1:]])
    part += 3
    assert (twin.tolist(), twin.grad.tolist(), base.tolist()) == ([0, 3], [1, 1], [0, 0])


def test_constructors(agree):
    def program(fw):
        made = fw.Tensor([1, 2]), fw.LongTensor([[1.5]]), fw.Tensor(), fw.ones(1).type(fw.IntTensor).new([4])
        return made, fw.Tensor(2, 3).shape, isinstance(made[1], fw.LongTensor), isinstance(made[0], fw.LongTensor)

    agree(program)


def test_frombuffer_shares_memory():
    memory = bytearray(4)
    anfold.frombuffer(memory, dtype=anfold.uint8, offset=1, count=2).fill_(7)
    assert list(memory) == [0, 7, 7, 0]


def test_devices():
    assert anfold.ones(1).device == anfold.device("cpu") != anfold.device("cuda", 1)
    assert [repr(anfold.device(name)) for name in ("cpu", "cuda:1")] == [
        repr(torch.device(n)) for n in ("cpu", "cuda:1")
    ]
    assert not anfold.backends.mps.is_available()


def test_assert_close():
    x = anfold.ones(2)
    anfold.testing.assert_close({"a": [x, 1.0]}, {"a": [x + 1e-6, 1]})
    for other, message in ((x + 1e-3, "2 of 2 elements"), (x.double(), "dtypes"), (x[:1], "shapes")):
        with pytest.raises(AssertionError, match=message):
            anfold.testing.assert_close([x], [other])


def test_a_pickle_keeps_the_order_of_strides():
    x = anfold.arange(24.0).view(1, 2, 3, 4).contiguous(memory_format=anfold.channels_last)
    for original in (anfold.nn.Parameter(x), anfold.arange(6).view(2, 3).t()):
        twin = pickle.loads(pickle.dumps(original))
        assert type(twin) is type(original) and anfold.equal(twin, original)
        assert twin.stride()[1:] == original.stride()[1:]


def test_from_dlpack_asks_a_device_that_we_lack_for_a_copy_on_the_cpu():
    class OnMetal:
        def __dlpack_device__(self):
            return 8, 0

        def __dlpack__(self, *, max_version=None, dl_device=None, copy=None):
            if dl_device != (1, 0):
                raise BufferError("only the CPU is offered")
            return np.arange(3).__dlpack__(max_version=max_version)

    assert anfold.from_dlpack(OnMetal(), device="cpu").tolist() == [0, 1, 2]
