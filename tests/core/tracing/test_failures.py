"""An exception undoes nothing: a jitted call leaves the state that the plain function would have left."""

import contextlib
import threading

import pytest

import anfold as af
from anfold import nn
from anfold._core.runtime import background
from anfold.nn import functional as F

T = af.tensor


def same_as_eager(program):
    """`program(jit)` gives nested lists of numbers."""
    results = []
    for jit in (lambda function: function, af.jit):
        af.manual_seed(0)
        results.append([T(each, dtype=af.float64) for each in program(jit)])
    af.testing.assert_close(results[1], results[0], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("ending", [StopIteration, KeyboardInterrupt, SystemExit])
def test_an_epoch_that_ends_in_an_exception_keeps_its_training(ending):
    def program(jit):
        model, losses = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 1)), []
        optimizer = af.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        @jit
        def epoch(batches):
            for x in batches:
                optimizer.zero_grad()
                losses.append(model(x).square().mean())
                losses[-1].backward()
                optimizer.step()
            raise ending

        for _ in range(2):
            with pytest.raises(ending):
                epoch(af.randn(3, 5, 3))
        return [x.tolist() for x in (*model.state_dict().values(), model[0].weight.grad, *losses, af.rand(2))]

    same_as_eager(program)


LOOKUPS = {
    "embedding": lambda table, ids: F.embedding(ids, table),
    "subscript": lambda table, ids: table[ids],
    "rearranged": lambda table, ids: table.gather(0, ids.view(-1, 1).expand(-1, 4)),
    "slice": lambda table, ids: table.index_select(0, ids[1:]),
    "cross_entropy": lambda table, ids: F.cross_entropy(table[:2], ids),
    "nll_loss": lambda table, ids: F.nll_loss(table[:2], ids, ignore_index=7),
    "one_hot": lambda table, ids: F.one_hot(ids, 4) * table[:2],
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_real_index_is_checked_at_its_op(name):
    def program(jit):
        table, errors = nn.Parameter(af.randn(4, 4)), []
        optimizer = af.optim.SGD([table], 0.1)

        @jit
        def step(ids, update):
            try:
                LOOKUPS[name](table, ids).square().sum().backward()
            except IndexError as failure:
                errors.append(str(failure))
            if update:
                optimizer.step(), optimizer.zero_grad()

        for number, last in enumerate((1, 4, 2, -1, -5, 7, -100, 3)):
            step(T([0, last]), number % 3 == 2)
        assert jit is not af.jit or not af.explain(step).reads
        return table.tolist(), list("".join(errors).encode())

    same_as_eager(program)


def test_checking_an_index_waits_only_for_a_program_that_writes_it(background_workers):
    x, table, fixed, place = af.ones(300, 300), af.arange(3.0), T([1]), T([0])
    seen = []

    @af.jit
    def step(index):
        picked = table[index]
        seen.append(bool(background.unfinished))
        place.add_(((x + picked) @ x @ x).amax().sign().long())
        return picked

    step(fixed), step(fixed)
    assert seen[-1] and step(place).item() == 2 and not seen[-1]
    with pytest.raises(IndexError, match="index 3"):
        step(place)


@pytest.mark.parametrize("factorise", [af.linalg.cholesky, af.linalg.inv, lambda a: af.linalg.solve(a, a[0])])
def test_a_factorisation_that_fails_reaches_its_handler(factorise):
    def program(jit):
        count = af.zeros(())

        @jit
        def step(a):
            count.add_(1)
            try:
                result = factorise(a * 2)
            except af.linalg.LinAlgError:
                result = factorise(a + af.eye(2))
            count.add_(10)
            return result

        return [*[step(a).tolist() for a in (af.eye(2), af.zeros(2, 2), af.eye(2))], count.item()]

    same_as_eager(program)


def test_under_fullgraph_a_factorisation_is_checked_late():
    factor = af.compile(lambda a: af.linalg.cholesky(a * 4), fullgraph=True)
    assert factor(af.eye(2)).tolist() == [[2, 0], [0, 2]]
    with pytest.raises(af.linalg.LinAlgError):
        factor(-af.eye(2))


@pytest.mark.parametrize("caught_inside", [False, True])
def test_a_late_check_leaves_the_writes_before_it_and_none_after_it(caught_inside):
    def program(jit):
        table, ring, made = nn.Parameter(af.randn(3, 2)), af.zeros(4), []
        optimizer = af.optim.Adam([table], 0.1)

        @jit
        def step(first, second):
            with contextlib.suppress(IndexError) if caught_inside else contextlib.nullcontext():
                optimizer.zero_grad()
                made.append(af.zeros(()))
                for place, ids in enumerate((first, second)):
                    made[-1].add_(1), ring[place].add_(af.rand(()))
                    table[ids + 1].square().sum().backward()
                    optimizer.step()
                    made[-1].add_(10), ring[2 + place].copy_(ring[0])
                ring.sum().item()
            ring.mul_(2)

        states = []
        for second in (1, 2, 0):
            with pytest.raises(IndexError) if second == 2 and not caught_inside else contextlib.nullcontext():
                step(T([0]), T([second]))
            states += [x.tolist() for x in (table, table.grad, ring, made[-1], optimizer.state[table]["step"])]
        return *states, af.rand(2).tolist()

    same_as_eager(program)


def test_only_what_depends_on_a_late_check_raises():
    kept = {}

    @af.jit
    def step(x, index):
        kept["before"] = x + 1
        kept["picked"] = x[index * 2]
        kept["dependent"], kept["after"] = kept["picked"] + x, (x * 3).add_(1)

    with pytest.raises(IndexError) as raised:
        step(T([1.0, 2.0]), T(1))
    assert (kept["before"].tolist(), kept["after"].tolist()) == ([2, 3], [4, 7])
    for use in (af.Tensor.tolist, af.sum, af.jit(af.sum)):
        with pytest.raises(IndexError) as again:
            use(kept["dependent"])
        assert str(again.value) == str(raised.value)


def test_a_check_that_fails_comes_before_a_later_exception():
    count = af.zeros(2)

    @af.jit
    def step(ending):
        count.add_(1)
        count.add_(count[count.long() + 1])
        raise ending

    with pytest.raises(IndexError) as raised:
        step(StopIteration)
    assert type(raised.value.__context__) is StopIteration and count.tolist() == [1, 1]
    with pytest.raises(KeyboardInterrupt):
        step(KeyboardInterrupt)
    with pytest.raises(IndexError):  # Ctrl-C does not wait for the program, so the first use tells
        count.tolist()
    assert count.tolist() == [2, 2]


def test_no_write_is_made_after_a_check_that_failed_in_another_thread():
    count = af.zeros(2)

    def look(x):
        with pytest.raises(IndexError):
            x.tolist()

    @af.jit
    def step():
        thread = threading.Thread(target=look, args=(count[count.add_(1).long() + 1],))
        thread.start(), thread.join()
        count.add_(10)

    with pytest.raises(IndexError):
        step()
    assert count.tolist() == [1, 1]
