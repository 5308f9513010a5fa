import itertools

import pytest

import anfold


def block(fw):
    return fw.arange(24.0).reshape(2, 3, 4).clone()


VIEWS = {
    "slice": lambda x: x[1, ::2, 1:3],
    "new axes": lambda x: x[None, ..., None, 0],
    "reshape that is a view": lambda x: x.permute(2, 0, 1).reshape(4, 6),
    "reshape that copies": lambda x: x.transpose(0, 2).reshape(-1),
    "contiguous of a whole": lambda x: x.contiguous(),
    "contiguous of a part": lambda x: x[:, 1].contiguous(),
    "chunk": lambda x: x.chunk(2, 2)[1],
    "unbind": lambda x: x.unbind(1)[2],
    "diagonal": lambda x: x.diagonal(1, 1, 2),
    "unfold": lambda x: x.unfold(2, 2, 2),
    "flip": lambda x: x.flip(0),
    "detach": lambda x: x.mT.detach()[0],
    "to itself": lambda x: x.to("cpu", x.dtype),
    "gathered": lambda x: x[[1, 0]],
    "repeat once": lambda x: x.repeat(1, 1, 1),
}


@pytest.mark.parametrize("name", VIEWS)
def test_writes_pass_where_they_do_in_pytorch(name, agree, jit):
    def program(fw):
        base = block(fw)
        view = VIEWS[name](base)
        view.mul_(2)
        base += 100
        return base, view, view.is_contiguous()

    agree(program, jit)


def test_strides(agree):
    def program(fw):
        x, images = block(fw), fw.zeros(2, 3, 4, 5).contiguous(memory_format=fw.channels_last)
        results = [
            x.mT,
            x.mT * 2,
            x.mT.clone(),
            x[:, ::2],
            x[0].expand(5, 3, 4),
            images,
            images.relu(),
            images.double(),
        ]
        return [(each.stride(), each.is_contiguous(memory_format=fw.channels_last)) for each in results]

    agree(program)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
def test_strides_after_a_norm_over_channels(name, training, agree, jit):
    orders = [*itertools.permutations(range(3)), *itertools.permutations(range(4)), (0, 4, 1, 2, 3), (0, 1, 2, 4, 3)]

    def program(fw):
        norm, strides = getattr(fw.nn.functional, name), []
        for order in orders:
            x = fw.ones([4] * len(order)).permute(order)
            strides += [
                norm(each, fw.zeros(4), fw.ones(4), None, None, training).stride() for each in (x, x[:, :, ::2])
            ]
        return strides

    agree(program, jit)


def test_batch_norm_of_a_transposed_input_can_be_viewed_flat(agree, jit):
    def program(fw):
        y = fw.nn.functional.batch_norm(block(fw).transpose(1, 2), None, None, training=True)
        flat = y.view(2, -1)
        y.relu_()
        return flat

    agree(program, jit)


WRITES = {
    "copy_": lambda y, w: y[0].copy_(w[1, 0]),
    "fill_": lambda y, w: y.fill_(3),
    "zero_ of a part": lambda y, w: y[:, 1].zero_(),
    "setitem": lambda y, w: y.__setitem__((slice(None), [0, 2]), w[0, :2]),
    "masked": lambda y, w: y.__setitem__(w > 10, 0),
    "add_": lambda y, w: y.mT[1].add_(w[0].T, alpha=3),
    "index_add_": lambda y, w: y.index_add_(0, w[0, 0, :2].long() * 0, w),
    "unsqueeze_": lambda y, w: y.unsqueeze_(1),
    "transpose_ of a view": lambda y, w: y[0].transpose_(0, 1)[1].zero_(),
    "fill_diagonal_": lambda y, w: y[0].T.fill_diagonal_(-1),
}


@pytest.mark.parametrize("name", WRITES)
def test_gradients_through_writes(name, agree, jit):
    def program(fw):
        w = block(fw).requires_grad_()
        y = w * 2
        WRITES[name](y, w)
        (y * y).sum().backward()
        return y.detach(), w.grad

    agree(program, jit)


def test_an_earlier_view_outlives_an_in_place_transpose(agree, jit):
    def program(fw):
        x = fw.zeros(2, 2)
        row = x[0]
        x.t_()
        row.add_(fw.arange(2.0))
        return x, row

    agree(program, jit)


def test_data_made_inside_a_function_is_new_on_every_call(agree, jit):
    agree(lambda fw: [fw.tensor([1.0, 2.0]).add_(1), fw.zeros(()).add_(1), fw.tensor(2).mul_(3)], jit)


def test_a_result_is_never_a_shared_constant():
    anfold.where(anfold.tensor(True), 7.0, 8.0).add_(1)
    anfold.full((), 7.0).add_(1)
    anfold.ones(()).fill_(7.0).add_(1)
    assert (anfold.zeros(()) + 7.0).item() == 7


def test_out(agree):
    def program(fw):
        whole, resized = fw.zeros(2, 3), fw.empty(0)
        fw.add(fw.ones(3), 2, out=whole[1])
        fw.sum(whole, axis=0, keepdims=True, out=resized)
        return whole, resized

    agree(program)


OVERLAPPING = {
    "one window": lambda x: x.unfold(2, 3, 1)[:, :, 0].mul_(2),
    "one tap of each window": lambda x: x[1].unfold(1, 2, 1)[..., 1].mul_(2),
    "one twin": lambda x: x[0].expand(5, 3, 4)[2, 1:].mul_(2),
    "no twin": lambda x: x.expand(5, 2, 3, 4)[:, :0].mul_(2),
    "all twins alike": lambda x: x[:, :1].expand(2, 7, 4).fill_(2),
    "only the shape": lambda x: x.expand(5, 2, 3, 4).unsqueeze_(0),
}


@pytest.mark.parametrize("name", OVERLAPPING)
def test_writes_through_views_that_repeat_elements(name, agree, jit):
    def program(fw):
        x = block(fw)
        return OVERLAPPING[name](x), x

    agree(program, jit)


def test_gradients_through_a_write_to_one_window(agree, jit):
    def program(fw):
        w = block(fw).requires_grad_()
        y = w * 2
        OVERLAPPING["one window"](y)
        (y * y).sum().backward()
        return y.detach(), w.grad

    agree(program, jit)


def test_overlapping_windows_must_agree(jit):
    x = anfold.arange(4.0)
    with pytest.raises(RuntimeError, match="different values for one place"):
        jit(lambda: x.unfold(0, 2, 1).__setitem__([0], -1))()
    assert x.tolist() == [0, 1, 2, 3]


def test_a_write_to_overlapping_windows_counts_each_element_once(jit):
    def doubled(x):
        y = x.clone()
        y.unfold(0, 2, 1).mul_(2)
        return y

    x = anfold.arange(4.0, requires_grad=True)
    y = jit(doubled)(x)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([0, 2, 4, 6], [2, 2, 2, 2])
