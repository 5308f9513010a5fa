import numpy as np
import pytest
import torch

import anfold

# Each is named after the op that its error must begin with. `x` is float32[2, 3].
MISTAKES = [
    ("add", lambda fw, x: x + fw.ones(4)),
    ("add_", lambda fw, x: x.add_(fw.ones(2, 2, 3))),
    ("addcmul", lambda fw, x: x.addcmul(x, x.T)),
    ("arange", lambda fw, x: fw.arange(0, 3, 0)),
    ("bitwise_and", lambda fw, x: x & x),
    ("cat", lambda fw, x: fw.cat([x, x.T])),
    ("cat", lambda fw, x: fw.cat([])),
    ("cat", lambda fw, x: fw.cat([x, None])),
    ("copy_", lambda fw, x: x.copy_(x.T)),
    ("div_", lambda fw, x: x.long().div_(2)),
    ("einsum", lambda fw, x: fw.einsum("ij,jk", x, x)),
    ("exp", lambda fw, x: fw.exp(np.ones(2))),
    ("expand", lambda fw, x: x.expand(4, 3)),
    ("fill_", lambda fw, x: x.byte().fill_(300)),
    ("gather", lambda fw, x: x.gather(1, fw.tensor([[3]]))),
    ("gather", lambda fw, x: x.gather(1, x)),
    ("index", lambda fw, x: x[2]),
    ("index", lambda fw, x: x[0, 0, 0]),
    ("index", lambda fw, x: x[::-1]),
    ("index", lambda fw, x: x[0.5]),
    ("index", lambda fw, x: x[:, fw.tensor([-4])]),
    ("index", lambda fw, x: x[[0, 1], [0, 1, 2]]),
    ("index_add", lambda fw, x: x.index_add_(0, fw.tensor([0, 2]), fw.ones(2, 3))),
    ("index_select", lambda fw, x: x.index_select(0, fw.tensor([-1]))),
    ("masked_fill", lambda fw, x: x.masked_fill(x, 0)),
    ("matmul", lambda fw, x: x @ x),
    ("matmul", lambda fw, x: x @ x.T.double()),
    ("max", lambda fw, x: x[:0].max(0)),
    ("mean", lambda fw, x: x.long().mean()),
    ("mul", lambda fw, x: x.long() * 2**70),
    ("mul_", lambda fw, x: x[:1].expand(2, 3).mul_(2)),
    ("permute", lambda fw, x: x.permute(0, 0)),
    ("randint", lambda fw, x: fw.randint(3, 3, (1,))),
    ("reshape", lambda fw, x: x.reshape(4, -1)),
    ("reshape", lambda fw, x: x.reshape(2.0, 3)),
    ("scatter", lambda fw, x: x.scatter_(1, fw.tensor([[0], [5]]), 1.0)),
    ("setitem", lambda fw, x: x.__setitem__(0, fw.ones(2))),
    ("softmax", lambda fw, x: x.softmax(2)),
    ("split", lambda fw, x: x.split([1, 1], 1)),
    ("stack", lambda fw, x: fw.stack([x, x.T])),
    ("sub", lambda fw, x: 1 - x.bool()),
    ("sum", lambda fw, x: x.sum((0, -2))),
    ("sum", lambda fw, x: x.sum(colour=1)),
    ("tensor", lambda fw, x: fw.tensor([[1], [2, 3]])),
    ("tensor", lambda fw, x: fw.tensor([1], requires_grad=True)),
    ("tensor", lambda fw, x: fw.tensor(np.array(["a"]))),
    ("topk", lambda fw, x: x.topk(4)),
    ("view", lambda fw, x: x.T.view(6)),
    ("zeros", lambda fw, x: fw.zeros(-1)),
    ("zeros", lambda fw, x: fw.zeros(1, dtype=np.float32)),
]


@pytest.mark.parametrize(("op", "mistake"), MISTAKES, ids=[op for op, _ in MISTAKES])
def test_a_mistake_gets_one_error_in_every_mode_and_changes_nothing(op, mistake):
    with pytest.raises(Exception) as theirs:
        mistake(torch, torch.ones(2, 3))
    kind = RuntimeError if theirs.type is NotImplementedError else theirs.type
    x, messages = anfold.ones(2, 3), []
    for wrap in (lambda function: function, anfold.jit):
        with pytest.raises(kind) as ours:
            wrap(lambda x: mistake(anfold, x))(x)
        messages.append(str(ours.value))
    assert messages[0] == messages[1]
    assert messages[0].startswith(f"{op}: ")
    assert messages[0].endswith(f"{__file__}:{mistake.__code__.co_firstlineno}")
    assert x.tolist() == [[1] * 3] * 2


def nested_in_itself():
    data = []
    data.append(data)
    return data


@pytest.mark.parametrize(
    "grow",
    [
        lambda: anfold.zeros([1] * 65),
        lambda: anfold.zeros([1] * 64).unsqueeze(0),
        lambda: anfold.zeros([1] * 64)[None],
        lambda: anfold.stack([anfold.zeros([1] * 64)]),
        lambda: anfold.zeros(2**40, 2**40),
        lambda: anfold.zeros(0, 2**62, 2**62),
        lambda: anfold.ones(1).expand(2**70),
        lambda: anfold.ones(2).repeat(2**60),
        lambda: anfold.arange(1e30),
        lambda: anfold.tensor(nested_in_itself()),
    ],
)
def test_limits(grow):
    with pytest.raises((RuntimeError, ValueError), match="at most"):
        grow()


def test_a_device_that_is_not_there():
    with pytest.raises(RuntimeError, match="mps"):
        anfold.ones(1).to("mps")


def test_number_of_threads():
    before = anfold.get_num_threads()
    with pytest.raises(RuntimeError, match="set_num_threads"):
        anfold.set_num_threads(0)
    anfold.set_num_threads(3)
    assert anfold.get_num_threads() == 3
    anfold.set_num_threads(before)
