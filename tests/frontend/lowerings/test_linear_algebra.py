"""Batches of tiny matrices: eager's values, pivots, gradients and errors."""

import pytest
import torch
from agreement import check
from saving import Model, save_and_load
from torch import linalg

import spotweld


def make_positive_definite(a):
    return a @ a.mT + torch.eye(a.size(-1))


CASES = {
    "solve": lambda a, b: (linalg.solve(a, b), linalg.solve(a, b[..., 0]), linalg.solve(a[0], b)),
    "solve_right": lambda a, b: linalg.solve(a.mT, b.mT, left=False),
    "solve_wide": lambda a, b: linalg.solve(a, b.repeat(1, 1, 9)),
    "inverse": lambda a, b: (linalg.inv(a), a[0].inverse()),
    "determinant": lambda a, b: (
        linalg.det(a),
        linalg.slogdet(a.mT),
        make_positive_definite(a).logdet(),
    ),
    "cholesky": lambda a, b: (
        factor := linalg.cholesky(make_positive_definite(a)),
        b.cholesky_solve(factor),
    ),
    "upper": lambda a, b: linalg.cholesky(make_positive_definite(a), upper=True).cholesky_inverse(
        upper=True
    ),
    "triangular": lambda a, b: linalg.solve_triangular(make_positive_definite(a), b, upper=True),
    "lu": lambda a, b: (factors := linalg.lu_factor(a), linalg.lu_solve(*factors, b, adjoint=True)),
    "unpacked": lambda a, b: linalg.lu(a[..., :2, :])[1:],
}


def make_well_conditioned(*shape):
    """Returns well-conditioned matrices of `shape`, with the pivots in random rows."""
    matrices = torch.randn(shape) + 2 * shape[-1] * torch.eye(shape[-1])
    return matrices.take_along_dim(torch.rand(*shape[:-1], 1).argsort(-2), -2)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("size", [1, 2, 4])
def test_agrees(name, size):
    check(CASES[name], make_well_conditioned(21, size, size), torch.randn(21, size, 2))


@pytest.mark.parametrize("name", CASES)
def test_gradients(name):
    args = make_well_conditioned(5, 3, 3).double(), torch.randn(5, 3, 2).double()
    check(CASES[name], *(tensor.requires_grad_() for tensor in args))


def test_the_largest_size_and_one_beyond():
    check(lambda a, b: linalg.solve(a, b), make_well_conditioned(19, 8, 8), torch.randn(19, 8))
    check(linalg.det, make_well_conditioned(3, 9, 9) / 9, library="_linalg_det")


def test_the_pivot_is_the_first_of_the_largest():
    check(
        linalg.lu_factor_ex, torch.tensor([[[1.0, 2], [-1, 3]], [[0, 1], [0, 2]], [[1, 2], [2, 4]]])
    )


def test_a_batch_of_any_size():
    compiled = torch.compile(lambda a: linalg.inv(a), backend="spotweld")
    for batch in (3, 40, 1, 0, 1001):
        torch.testing.assert_close(compiled(a := make_well_conditioned(batch, 3, 3)), linalg.inv(a))


@pytest.mark.parametrize(
    "function",
    [linalg.inv, linalg.cholesky, linalg.lu_factor, lambda a: linalg.solve(a, a)[..., 0, 0] + 1],
)
@pytest.mark.parametrize("is_batch", [False, True])
def test_a_singular_matrix_raises_eagers_error(function, is_batch):
    matrices = torch.eye(3).repeat(50, 1, 1)
    matrices[37] = torch.tensor([[1.0, 3, 0], [3, 9, 0], [0, 0, 1]])
    operand = matrices if is_batch else matrices[37]
    with pytest.raises(RuntimeError) as expected:
        function(operand)
    compiled = torch.compile(lambda a: function(a), backend="spotweld")
    with pytest.raises(expected.type) as actual:
        compiled(operand)
    assert str(expected.value).startswith(str(actual.value))


def test_traced_and_saved(tmp_path):
    a, b = make_well_conditioned(9, 3, 3), torch.randn(9, 3)
    program = save_and_load(tmp_path, Model(lambda _, a, b: linalg.solve(a, b)), (a, b))
    for run in (program, spotweld.trace(linalg.solve, a, b)):
        torch.testing.assert_close(run(a, b), linalg.solve(a, b))
        with pytest.raises(RuntimeError, match="singular"):
            run(a * 0, b)


def make_gram_matrices(size, dtype=torch.float32):
    """Returns Gram matrices, of which every second has a rank of exactly `size - 1`."""
    factors = torch.randint(-4, 5, (60, size, size - 1)).to(dtype)
    matrices = factors @ factors.mT
    matrices[::2] += 8 * torch.eye(size)
    return matrices


SINGULAR_CASES = {
    "inverse": lambda a: linalg.inv_ex(a),
    "solve": lambda a: (linalg.solve_ex(a, a + 1), linalg.solve_ex(a.mT, a[..., 0] + 1)),
    "broadcast": lambda a: (linalg.solve_ex(a, a[0]), linalg.solve_ex(a[1], a + 1, left=False)),
    "cholesky": lambda a: (linalg.cholesky_ex(a), linalg.cholesky_ex(a, upper=True).info),
    "lu": lambda a: linalg.lu_factor_ex(a * 2),
    "slogdet": lambda a: linalg.slogdet(a),
}


@pytest.mark.parametrize("name", SINGULAR_CASES)
@pytest.mark.parametrize(("size", "dtype"), [(3, torch.float32), (4, torch.float64)])
def test_singular_matrices_give_eagers_info_and_values(name, size, dtype):
    check(SINGULAR_CASES[name], make_gram_matrices(size, dtype))


def get_outcome(function, *args):
    try:
        return function(*args)
    except RuntimeError as error:
        return type(error), str(error)


@pytest.mark.parametrize("function", [linalg.inv, linalg.cholesky, lambda a: linalg.solve(a, a[0])])
def test_a_singular_matrix_raises_exactly_when_eager_does(function):
    compiled = torch.compile(lambda a: function(a), backend="spotweld")
    for matrix in [torch.arange(1.0, 10).view(3, 3), *make_gram_matrices(3)[1::2]]:
        actual, expected = get_outcome(compiled, matrix), get_outcome(function, matrix)
        assert actual == expected if isinstance(expected, tuple) else actual.equal(expected)


def test_only_nearly_singular_matrices_reach_lapack():
    compiled, matrices = (
        torch.compile(lambda a: linalg.inv(a), backend="spotweld"),
        make_well_conditioned(99, 3, 3),
    )
    compiled(matrices)
    with torch.profiler.profile(record_shapes=True) as profile:
        compiled(matrices)
        matrices[7] = torch.tensor([[1, 1, 0], [1, 1 + 2**-22, 0], [0, 0, 1]])
        compiled(matrices)
    calls = [event for event in profile.events() if event.name == "aten::linalg_inv_ex"]
    assert [event.input_shapes[0] for event in calls] == [[1, 3, 3]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_saved_program_raises_for_a_singular_matrix(tmp_path, dtype):
    singular = torch.arange(1, 10, dtype=dtype).view(3, 3)
    program = save_and_load(tmp_path, Model(lambda _, a, b: linalg.inv(a)), (singular, None))
    with pytest.raises(RuntimeError, match="singular"):
        program(singular, None)
    epsilon = torch.finfo(dtype).eps
    regular = torch.tensor([[1, 1, 2**60], [1, 1 + epsilon, 0], [0, 0, 2**-30]], dtype=dtype)
    torch.testing.assert_close(program(regular, None), linalg.inv(regular))


@pytest.mark.parametrize("size", [2, 9])
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("factorize", [linalg.cholesky, linalg.inv])
def test_an_unused_factorization_raises(factorize, size, requires_grad):
    def validate(a):
        factorize(a)
        return a * 2

    compiled = torch.compile(validate, backend="spotweld")
    assert compiled(torch.eye(size, requires_grad=requires_grad)).equal(2 * torch.eye(size))
    with pytest.raises(linalg.LinAlgError):
        compiled(torch.ones(size, size, requires_grad=requires_grad))


def test_an_unused_factorization_raises_when_saved(tmp_path):
    identity = torch.eye(3).repeat(4, 1, 1)
    program = save_and_load(
        tmp_path, Model(lambda _, a, b: (linalg.cholesky(a), b + 1)[1]), (identity, identity + 1)
    )
    assert program(identity, identity).equal(identity + 1)
    with pytest.raises(RuntimeError, match="positive-definite"):
        program(-identity, identity)


def test_a_factorization_under_vmap():
    check(
        lambda a: torch.func.vmap(linalg.inv)(a),
        make_well_conditioned(5, 3, 3),
        library="_linalg_check_errors",
    )
