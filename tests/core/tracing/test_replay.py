"""What makes a call build a graph, what cuts it into pieces, and that earlier calls change no bit."""

import io

import pytest

import anfold as af
from anfold import nn
from anfold._core.differentiation import stretches
from anfold._core.support.settings import settings
from anfold._core.tracing import worth

T = af.tensor


def traces():
    return af.stats()["traces"]


class Run:
    def __init__(self, wrap=af.jit):
        af.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(6, 20), nn.BatchNorm1d(20), nn.Dropout(0.2), nn.Linear(20, 1))
        self.model.table = nn.Parameter(af.randn(40, 6))
        self.optimizer = af.optim.AdamW(self.model.parameters())
        self.scheduler = af.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.1, total_steps=20)  # moves a beta too
        self.scaler, self.step = af.amp.GradScaler("cpu", growth_interval=2), wrap(self._step)

    def _step(self, place):
        self.optimizer.zero_grad()
        rows = self.model.table[place : place + 25]
        loss = self.model(rows).square().mean() + rows.sum() / (place + 1)
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()
        return loss.detach()

    def parts(self):
        return [self.model, self.optimizer, self.scheduler, self.scaler]


def test_a_step_with_a_schedule_a_scaler_and_a_position_is_one_native_call():
    run = Run(af.compile(fullgraph=True))
    losses = [run.step(place).item() for place in range(2)]
    before = traces()
    losses += [run.step(place).item() for place in range(2, 8)]
    assert traces() == before and not af.explain(run.step).reads and len(run.step._memory.last.programs) == 1
    eager = Run(lambda f: f)
    assert losses == pytest.approx([eager.step(place).item() for place in range(8)], rel=1e-3)


def test_a_resumed_run_continues_bit_for_bit():
    run, file = Run(), io.BytesIO()
    for place in range(3):
        run.step(place)
    af.save({"parts": [part.state_dict() for part in run.parts()], "random": af.get_rng_state()}, file)
    losses = [run.step(place).item() for place in range(3, 6)]
    resumed, state = Run(), af.load(io.BytesIO(file.getvalue()))
    for part, saved in zip(resumed.parts(), state["parts"]):
        part.load_state_dict(saved)
    af.set_rng_state(state["random"])
    assert [resumed.step(place).item() for place in range(3, 6)] == losses
    assert all(map(af.equal, run.model.state_dict().values(), resumed.model.state_dict().values()))


def test_positions_build_no_graph():
    def decode(cache, place):
        cache[:, place : place + 1] = place + 1.0
        cache[0, place] *= 2
        return (cache * 3)[:, place]

    f, cache = af.jit(decode), af.zeros(2, 9)
    for place in range(9):
        before = traces()
        assert f(cache, place).tolist() == [6 * (place + 1), 3 * (place + 1)]
        assert place < 2 or traces() == before
    with pytest.raises(IndexError):
        f(cache, 9)
    assert cache.tolist() == [list(range(2, 20, 2)), list(range(1, 10))]


@pytest.mark.parametrize("pick", [lambda x, i: x[i : i + 50], lambda x, i: x[:, i : i + 21], lambda x, i: x[:, i]])
@pytest.mark.parametrize("source", [lambda x: x, lambda x: x.exp().permute(2, 0, 1)], ids=["leaf", "computed"])
def test_a_position_that_has_moved_gives_the_bits_of_one_that_has_not(source, pick):
    table = af.randn(60, 33, 70, requires_grad=True)

    def f(place):
        total = pick(source(table), place).sum()
        return total, af.autograd.grad(total.sin(), table)[0].norm()

    warm = af.jit(f)
    warm(1), warm(2)
    assert all(map(af.equal, warm(3), af.jit(f)(3)))


def test_slices_that_tile_an_axis_or_trim_it_are_no_indices():
    f = af.jit(lambda x: [(y := x * 2)[:, 1:-1] + 1, *[y[t] + 1 for t in range(8)], y[:, :3] * y[:, 3:6]])
    f(af.ones(8, 9))
    assert not any("gather" in op for kernel in af.explain(f).kernels for op in kernel.ops)


def test_a_setting_of_the_compiler_chooses_another_program(monkeypatch):
    f, before = af.jit(lambda x: x @ x), traces()
    for precision in ("highest", "medium", "highest"):
        monkeypatch.setattr(settings, "product_precision", precision)
        f(af.ones(2, 2))
    assert traces() == before + 2


def test_branches_add_up_and_do_not_multiply():
    @af.jit
    def f(x, flags):
        for flag in flags:
            x = x * 2 if (flag + x.sum() * 0) else x + 1
        return x

    for bits in range(64):
        flags, expected = [bits >> place & 1 for place in range(6)], 1
        for flag in flags:
            expected = expected * 2 if flag else expected + 1
        assert f(af.ones(1), flags).item() == expected
    assert f._memory.paths.programs <= 6


def test_explain_lists_the_reads_and_fullgraph_refuses_them():
    def f(x):
        x.add_(1)
        return af.cond(x > 0, x.exp, x.sin).item()

    jitted, x = af.jit(f), af.zeros(())
    jitted(x)
    report = af.explain(jitted)
    assert [read.reason for read in report.reads] == ["cond", "item"]
    assert f"test_replay.py:{f.__code__.co_firstlineno + 2}" in str(report.reads[1]) in str(report)
    with pytest.raises(RuntimeError, match=r"(?s)fullgraph.*item.*test_replay\.py"):
        af.compile(f, fullgraph=True)(x)


def test_check_passes_sound_steps():
    run = Run(af.jit(check=True))
    for place in range(3):
        run.step(place)


def test_check_finds_a_wrong_match_of_an_op():
    f, x = af.jit(lambda op: op(x), check=True), T(1.0)
    f(af.sin), f(af.cos)
    (operand,) = f._memory.paths.root().children.values()
    first, second = operand.children
    operand.children[second] = operand.children[first]
    with pytest.raises(RuntimeError, match=r"(?s)replay would have run another graph.*- sin.*\+ cos"):
        f(af.cos)


def test_check_finds_a_wrong_match_of_a_backward():
    f, x = af.jit(lambda op: af.autograd.grad(op(x), x)[0], check=True), T(1.0, requires_grad=True)
    f(af.sin), f(af.cos)
    first, second = remembered = f._memory.paths.stretches
    assert type(remembered[first]) is stretches.Stretch
    remembered[second] = remembered[first]
    with pytest.raises(RuntimeError, match="replay would have run another graph"):
        f(af.cos)


def test_a_function_that_never_repeats_a_path_soon_runs_op_by_op():
    f, before = af.jit(lambda x, count: sum([x] * count)), traces()
    with pytest.warns(af.PerformanceWarning, match="new order"):
        assert [f(T(2), count).item() for count in range(1, 100)] == list(range(2, 200, 2))
    assert traces() - before == worth.PATIENCE and "runs uncompiled" in str(af.explain(f))


def test_a_function_that_was_given_up_is_compiled_again_once_it_repeats():
    f = af.jit(lambda x, count: sum([x] * count))
    with pytest.warns(af.PerformanceWarning, match="new order"):
        for count in range(1, worth.PATIENCE + 1):
            f(T(2), count)
    before = traces()
    assert {f(T(2), 50).item() for _ in range(worth.FIRST_RETRY)} == {100} and traces() == before
    assert {f(T(2), 50).item() for _ in range(2 * worth.PATIENCE)} == {100} and traces() == before + 1
    assert "runs uncompiled" not in str(af.explain(f))
