"""Derivatives whose formulas PyTorch replaces on fake tensors, or changes under `create_graph`."""

import pytest
import torch
from agreement import assert_agrees, assert_identical, record_graphs
from torch.autograd import grad
from torch.testing import assert_close

import spotweld

INF, NAN = float("inf"), float("nan")


def compile_function(function, **settings):
    return torch.compile(function, backend="spotweld", fullgraph=True, **settings)


def compute_derivatives(function, values, order=1, create_graph=False, dtype=torch.float32):
    x = torch.tensor(values, dtype=dtype, requires_grad=True)
    derivatives = [function(x)]
    for index in range(order):
        root = derivatives[-1]
        seed = torch.linspace(-0.5, 1.5, root.numel()).view(root.shape).to(root.dtype)
        derivatives += grad(root, x, seed, create_graph=create_graph or index < order - 1)
    return derivatives


def assert_same_derivatives(function, points, dynamic=False, **settings):
    compiled = compile_function(function, dynamic=dynamic)
    for values in points:
        actual, expected = (
            compute_derivatives(f, values, **settings) for f in (compiled, function)
        )
        assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("name", ["min", "max", "median", "nanmedian"])
def test_gradient_of_a_full_reduction_reaches_only_the_selected_elements(name):
    def function(x):
        return getattr(x, name)()

    compiled = compile_function(function)
    for values in ([0.0, 1, 2, 3], [2.0, 0, 0, 2], [NAN, 1, NAN, 0]):
        x = torch.tensor(values, requires_grad=True)
        for seed in map(torch.tensor, (INF, NAN, -1.0)):
            assert_identical(*grad(compiled(x), x, seed), *grad(function(x), x, seed))


def test_second_derivative_of_a_minimum():
    assert_same_derivatives(lambda x: x.min().sqrt(), [[0.0, 1, 2], [4.0, 4, 9]], order=2)


PRODUCTS = {
    "prod": lambda x: x.prod(),
    "prod along a dimension": lambda x: x.prod(-1),
    "cumprod": lambda x: x.cumprod(-1),
}
FINITE_FACTORS = [
    [[1.0, 2, 3, 4], [2, -1, 0.5, 3]],
    [[1.0, 0, 3, 4], [2, -1, 0.5, 3]],
    [[0.0, 2, 0, 4], [2, 3, 0, 0]],
]
EXTREME_FACTORS = [
    [[1.0, INF, 3, 4], [2, -1, 0.5, 3]],
    [[1.0, NAN, 3, 4], [2, -1, 0.5, 3]],
    [[0.0, 0, INF, 4], [2, -1, 0.5, 3]],
    [[1e-30, 1e-30, 3, 4], [2, -1, 0.5, 3]],
    [[1e30, 1e30, 3, 4], [2, -1, 0.5, 3]],
]


@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name):
    for create_graph in (False, True):
        points = FINITE_FACTORS + EXTREME_FACTORS
        assert_same_derivatives(PRODUCTS[name], points, create_graph=create_graph)
    assert_same_derivatives(PRODUCTS[name], FINITE_FACTORS, order=2)


def test_complex_products():
    points = [[[1j, 2, 3 - 1j], [2, 0.5j, 1]], [[1j, 0, 3 - 1j], [0, 2j, 0]]]
    assert_same_derivatives(lambda x: x.cumprod(1) + x.prod(0), points, dtype=torch.complex64)


def test_gradient_of_cumprod_does_not_specialize_on_the_length():
    points = [[1.5, 0.5, 0.0, 2.0] * count for count in (2, 3)]
    with record_graphs() as graphs:
        assert_same_derivatives(PRODUCTS["cumprod"], points, dynamic=True)
    assert len(graphs) == 2


@pytest.mark.parametrize(
    "settings", [{}, {"create_graph": True}, {"order": 2}], ids=["first", "recorded", "second"]
)
def test_determinants_of_identity_singular_and_general_matrices(settings):
    matrices = [[[1.0, 0], [0, 1]], [[1.0, 2], [2, 4]], [[3.0, 1], [-2, 5]]]
    assert_same_derivatives(
        lambda x: torch.linalg.det(x), [matrices], dtype=torch.float64, **settings
    )


def test_logit_of_nan_under_create_graph():
    assert_same_derivatives(lambda x: x.logit(0.1), [[NAN, 0.0, 0.5]], create_graph=True)


def test_second_derivative_of_a_complex_determinant():
    matrices = [[[1j, 0], [0, 1j]], [[1, 2j], [2, 4j]]]
    assert_same_derivatives(lambda x: x.det(), [matrices], order=2, dtype=torch.complex128)


@pytest.mark.parametrize("decompose", [torch.linalg.eig, torch.linalg.eigh])
def test_loss_that_depends_on_the_phase_of_an_eigenvector_raises(decompose):
    def function(x):
        return decompose(x)[1]

    x, gradients = torch.randn(3, 3, dtype=torch.complex128, requires_grad=True), []
    for run in (compile_function(function), function):
        gradients.append(grad(run(x).abs().sum(), x))
        with pytest.raises(RuntimeError, match="ill-defined"):
            grad(run(x).imag.sum(), x)
    assert_close(*gradients)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_quantile_outside_the_unit_interval_raises(requires_grad):
    compiled = compile_function(lambda x, q: x.quantile(q))
    x = torch.randn(9, requires_grad=requires_grad)
    assert_close(compiled(x, torch.tensor(0.3)), x.quantile(0.3))
    with pytest.raises(RuntimeError, match=r"in the range \[0, 1\]"):
        compiled(x, torch.tensor(-0.05))


def test_gradient_taken_inside_a_traced_function():
    def function(x):
        x = x.detach().requires_grad_()
        return grad(x.min().sqrt(), x)[0]

    x = torch.tensor([0.0, 1, 2])
    assert_identical(spotweld.trace(function, x)(x), function(x))


def test_function_transforms_keep_the_formulas_that_they_use_in_eager():
    function = torch.func.grad(lambda x: x.min().sqrt())
    x = torch.tensor([0.0, 1, 2])
    assert_identical(compile_function(function)(x), function(x))


def test_gradient_of_a_result_with_the_negative_bit():
    x = torch.randn(5, 7, dtype=torch.complex64, requires_grad=True)

    def function(x):
        return (x * 2).conj().imag

    assert_agrees(compile_function(function), function, [x])


def test_nested_gradients_inside_a_compiled_function():
    def function(x):
        (force,) = grad((x.sin() * x**3).sum(), x, create_graph=True)
        (stiffness,) = grad(force.sum(), x, create_graph=True)
        return force * stiffness

    compiled = torch.compile(function, backend="spotweld")
    assert_close(*(compute_derivatives(f, [0.5, -1, 2]) for f in (compiled, function)))
