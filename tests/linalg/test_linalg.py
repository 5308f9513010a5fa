"""Solvers and decompositions against PyTorch: values, two orders of derivatives, and errors."""

import pickle

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

import anfold

# `A`, `B` and so on are random operands of the shapes that follow the code.
CASES = [
    ("L.solve(A, B)", (2, 3, 3), (2, 3, 2)),
    ("L.solve(A, B)", (2, 3, 3), (2, 3)),
    ("L.solve(A, B, left=False)", (2, 1, 3, 3), (4, 1, 2, 2, 3)),
    ("L.solve_triangular(A, B, upper=False)", (3, 3), (2, 3, 2)),
    ("L.solve_triangular(A, B, upper=False, left=False, unitriangular=True)", (2, 3, 3), (2, 3)),
    ("L.inv(A), L.det(A), L.slogdet(A), L.matrix_power(A, -2)", (2, 3, 3)),
    ("L.cholesky(A @ A.mT), (A @ A.mT).cholesky(True), (A @ A.mT).logdet()", (2, 3, 3)),
    ("B.cholesky_solve(A.tril()), A.triu().cholesky_inverse(True)", (2, 3, 3), (2, 3, 2)),
    *[("L.qr(A)", shape) for shape in ((2, 3, 2), (2, 2, 3))],
    ("L.eigh(A + A.mT)[0], L.eigh(A + A.mT)[1].abs(), L.eigvalsh(A + A.mT, 'U')", (2, 3, 3)),
    *[("*[x.abs() for x in L.svd(A, False)], L.svdvals(A)", shape) for shape in ((2, 3, 2), (2, 2, 3))],
    ("L.svd(A).U[:, :2].abs(), L.svd(A.mT).Vh[:2].abs(), (u := L.svd(A.detach()).U) @ u.mT", (5, 2)),
    *[("L.pinv(A)", shape) for shape in ((2, 3, 2), (2, 2, 3))],
    ("L.pinv(A @ B, rtol=1e-9), L.pinv(A @ A.mT, atol=1e-9, hermitian=True)", (2, 3, 2), (2, 2, 3)),
    ("L.lstsq(A, B, driver='gelsd')", (2, 3, 2), (2, 3, 3)),
    ("L.matrix_norm(A, 2), L.norm(A, -2, (2, 0), True), A.norm('nuc', (0, 1)), L.cond(A)", (2, 3, 3)),
]


def evaluate(fw, code, *operands):
    results = eval(f"[{code}]", {"L": fw.linalg, "fw": fw, **dict(zip("AB", operands))})
    return [x for result in results for x in (result if isinstance(result, tuple) else [result])]


def derivatives(fw, code, operands):
    """The results, the gradient of a weighted sum of their squares, and that of the same sum over the gradient."""
    found = level = evaluate(fw, code, *operands)
    for again in (True, False):
        weighted = [x * x * fw.arange(x.numel()).double().cos().reshape(x.shape) for x in level if x.requires_grad]
        level = list(fw.autograd.grad(sum(x.sum() for x in weighted), operands, create_graph=again))
        found = found + level
    return [x.detach() for x in found]


def assert_alike(ours, theirs, tolerance=1e-8):
    for place, (got, want) in enumerate(zip(ours, theirs, strict=True)):
        assert (tuple(got.shape), f"torch.{got.dtype.name}") == (tuple(want.shape), str(want.dtype)), place
        np.testing.assert_allclose(got.numpy(), want.numpy(), tolerance, tolerance, err_msg=f"result {place}")


def random(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) + 2 * np.eye(*shape[-2:]) for shape in shapes]


@pytest.mark.filterwarnings("ignore:torch.cholesky is deprecated")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_values_and_two_derivatives(case):
    code, *shapes = case
    ours, theirs = ([fw.tensor(x, requires_grad=True) for x in random(*shapes)] for fw in (anfold, torch))
    assert_alike(derivatives(anfold, code, ours), derivatives(torch, code, theirs))


def test_a_compiled_step_with_each_family():
    code = "L.solve(A, B), L.cholesky(A @ A.mT), L.qr(B).Q, L.svdvals(B), L.eigvalsh(A + A.mT), L.pinv(B), A.det()"
    ours, theirs = ([fw.tensor(x, requires_grad=True) for x in random((3, 3), (3, 2))] for fw in (anfold, torch))
    step = anfold.compile(lambda *operands: derivatives(anfold, code, operands), fullgraph=True)
    for _ in range(2):
        assert_alike(step(*ours), derivatives(torch, code, theirs))
    assert not anfold.explain(step).reads


def both(code, *arrays):
    return [evaluate(fw, code, *map(fw.tensor, arrays)) for fw in (anfold, torch)]


SINGULAR, WITH_NAN = np.array([[1.0, 2], [2, 4]]), np.array([[1, np.nan], [np.nan, 2]])


@pytest.mark.parametrize("upper", [False, True])
def test_a_triangular_system_of_several_blocks_ignores_the_other_triangle(upper):
    a, b = random((2, 75, 75), (2, 75, 3))
    a = np.where(np.tri(75, k=-1, dtype=bool) if upper else ~np.tri(75, dtype=bool), np.nan, a + 9 * np.eye(75))
    assert_alike(*both(f"L.solve_triangular(A, B, upper={upper})", a, b))


@pytest.mark.parametrize(
    ("code", "matrix"),
    [
        ("L.det(A), L.slogdet(A)[1], A.logdet(), L.cond(A, 1), L.matrix_rank(A), L.pinv(A)", SINGULAR),
        ("L.matrix_rank(A, 6.0), L.matrix_rank(A, hermitian=True), L.cholesky_ex(A).info", SINGULAR),
        ("L.lstsq(A, A[0])", SINGULAR),
        ("A.logdet(), L.cholesky_ex(A).info, L.qr(A, 'r'), fw.svd(A, compute_uv=False)", -np.eye(3)),
        ("L.inv(A), L.det(A), L.slogdet(A), L.eigh(A), L.cholesky_ex(A).info", WITH_NAN),
        ("L.solve_triangular(A, A + 1, upper=True)", np.diag([0.0, 1])),
        ("L.inv(A), L.det(A), L.cholesky(A), L.svd(A), L.eigh(A), L.pinv(A), L.solve(A, A)", np.zeros((2, 0, 0))),
    ],
)
def test_degenerate_matrices(code, matrix):
    assert_alike(*both(code, matrix))


@pytest.mark.parametrize(
    ("code", "matrix"),
    [
        *[(code, SINGULAR) for code in ("L.inv(A)", "L.solve(A, A)", "L.cholesky(A)", "A.matrix_power(-1)")],
        *[(code, WITH_NAN) for code in ("L.cholesky(A)", "L.svd(A)", "L.svdvals(A)", "L.pinv(A)")],
        ("A.cholesky_inverse()", np.diag([1.0, 0])),
    ],
)
def test_one_bad_matrix_in_a_batch_raises(code, matrix, jit):
    batch = np.stack([np.eye(2), matrix])
    with pytest.raises(torch.linalg.LinAlgError):
        evaluate(torch, code, torch.tensor(batch))
    function = jit(lambda a: evaluate(anfold, code, a))
    with pytest.raises(anfold.linalg.LinAlgError) as caught:
        function(anfold.tensor(batch))[0].tolist()
    assert type(pickle.loads(pickle.dumps(caught.value))) is anfold.linalg.LinAlgError
    assert all(x.isfinite().all() for x in function(anfold.tensor(batch[[0, 0]])))


def test_a_bad_matrix_leaves_the_others_alone():
    factors, info = anfold.linalg.cholesky_ex(anfold.tensor(np.stack([np.diag([4.0, 9, -1]), np.diag([4.0, 9, 1])])))
    assert info.tolist() == [3, 0]
    assert factors[0].isnan().all() and factors[1].diagonal().tolist() == [2, 3, 1]


@pytest.mark.parametrize(
    "code",
    [
        "L.inv(A[:2])", "L.inv(A.long())", "L.det(A.half())", "L.svd(A[0])", "L.solve(A, A[:2])", "L.qr(A, 'full')",
        "L.solve(A, A.float())", "L.solve(A, A[0], left=False)", "L.eigh(A, 'X')", "L.svd(A, driver='gesvd')",
        "L.lstsq(A, A[:2])", "L.lstsq(A, A, driver='x')", "L.matrix_norm(A, 3)", "L.cond(A[:2], 'fro')",
        "L.solve_triangular(A, A[0], upper=True)", "L.solve(A.expand(2, 3, 3), A.expand(4, 3, 3))",
        "L.qr(A[:, :2].requires_grad_(), 'complete').Q.sum().backward()",
    ],
)  # fmt: skip
def test_bad_arguments(code):
    for fw in (torch, anfold):
        with pytest.raises(RuntimeError):
            evaluate(fw, code, fw.eye(3).double())


def test_the_determinant_of_a_singular_matrix_has_its_cofactors_as_gradient():
    a = anfold.tensor(np.stack([SINGULAR, np.eye(2)]), requires_grad=True)
    a.det().sum().backward()
    np.testing.assert_allclose(a.grad.numpy(), [[[4, -2], [-2, 1]], np.eye(2)], atol=1e-14)


@pytest.mark.parametrize("code", ["L.svdvals(A)", "L.eigvalsh(A)", "L.eigh(A)[0]", "L.svd(A).S", "L.pinv(A)"])
def test_gradients_that_exist_where_values_repeat(code):
    found = []
    for fw in (anfold, torch):
        a = fw.eye(3).double().requires_grad_()
        found.append(fw.autograd.grad(evaluate(fw, code, a)[0].square().sum(), a))
    assert_alike(*found)


def test_lapack_runs_on_one_thread_and_gives_the_others_back(monkeypatch):
    def counts():
        return {each["num_threads"] for each in threadpool_info() if "numpy" in each["filepath"]}

    seen, inverse = [], np.linalg.inv
    monkeypatch.setattr(np.linalg, "inv", lambda a: seen.append(counts()) or inverse(a))
    a, results = anfold.tensor(random((200, 200))[0]), []
    for threads in (1, 3):
        with threadpool_limits(threads, "blas"):
            results.append(a.inverse())
            assert counts() == {threads}
    assert seen == [{1}, {1}]
    assert anfold.equal(*results)
