"""Derivatives beyond the first are compiled, once for all sizes, and as far as they are used."""

from functools import partial

import pytest
import torch
from agreement import assert_meets_criterion, get_fallback_ops, record_graphs
from torch import nn
from torch.autograd import grad
from torch.testing import assert_close

from spotweld.graph.nodes import Node


def make_network():
    return nn.Sequential(
        nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 16), nn.SiLU(), nn.Linear(16, 1)
    )


def compute_gradient(y, x):
    return grad(y.sum(), x, create_graph=True)[0]


def step(run, net, x):
    laplacian = compute_gradient(compute_gradient(run(x), x)[:, 0], x)
    return grad(laplacian.square().mean(), [layer.weight for layer in net[::2]])


def test_each_order_is_fused():
    net, x = make_network(), torch.randn(50, 3, requires_grad=True)
    with record_graphs() as graphs:
        assert_close(step(torch.compile(net, backend="spotweld"), net, x), step(net, net, x))
    assert len(graphs) > 4 and not get_fallback_ops(graphs)


def test_forces_do_not_pay_for_the_gradients_of_weights():
    net, x = make_network(), torch.randn(50, 3, requires_grad=True)
    energy = torch.compile(net, backend="spotweld")(x)
    with record_graphs() as graphs:
        assert_close(compute_gradient(energy, x), compute_gradient(net(x), x))
    assert [sum(isinstance(output, Node) for output in graph.outputs) for graph in graphs] == [1]


def test_new_sizes_need_no_new_programs():
    net = make_network()

    def compute_energy(positions, first, second):
        gaps = (positions[first] - positions[second] + 0.1).reshape(-1, 1, 3)[1:, 0]
        return net(positions.new_zeros(positions.shape).index_add(0, first[1:], gaps.sin())).mean()

    compiled = torch.compile(compute_energy, backend="spotweld", dynamic=True)
    for index, (atoms, pairs) in enumerate([(20, 57), (31, 90), (75, 41), (9, 300)]):
        args = (
            torch.randn(atoms, 3, requires_grad=True),
            *(torch.randint(atoms, (pairs,)) for _ in "ab"),
        )
        with record_graphs() as graphs:
            actual, expected = (
                grad(compute_gradient(run(*args), args[0]).square().sum(), net[0].weight)
                for run in (compiled, compute_energy)
            )
        assert_close(actual, expected)
        assert bool(graphs) == (index == 0)


def test_sizes_that_were_equal_by_chance_may_part():
    def function(x, y):
        return (x[:, None] * y).sin().flatten()[1:].cumsum(0)

    def differentiate(run, x, y):
        return grad(compute_gradient(run(x, y), x).square().sum(), (x, y))

    compiled = torch.compile(function, backend="spotweld", dynamic=True)
    for sizes in [(4, 5), (3, 3), (3, 8), (2, 3), (5, 6), (1, 4), (7, 2)]:
        args = [torch.randn(size, requires_grad=True) for size in sizes]
        assert_meets_criterion(
            differentiate(compiled, *args), partial(differentiate, function), *args
        )


@pytest.mark.parametrize("creates_leaf", [False, True])
def test_a_function_that_differentiates_inside_itself(creates_leaf):
    net, x = make_network(), torch.randn(40, 3, requires_grad=not creates_leaf)

    def compute_loss(x):
        x = x.detach().requires_grad_() if creates_leaf else x
        y = net(x)
        return (compute_gradient(y, x).norm(dim=1) - 1).square().mean() + y.mean()

    compiled = torch.compile(compute_loss, backend="spotweld")
    assert_close(*(grad(run(x), [*net.parameters()]) for run in (compiled, compute_loss)))


def test_learning_to_learn():
    weights = [torch.randn(5, 5, requires_grad=True) for _ in range(2)]
    x = torch.randn(7, 5)

    def loss(first, second):
        return ((x @ first).tanh() @ second).square().mean()

    def compute_meta_gradients(loss):
        adapted = weights
        for _ in range(2):
            slopes = grad(loss(*adapted), adapted, create_graph=True)
            adapted = [
                weight - 0.1 * gradient for weight, gradient in zip(adapted, slopes, strict=True)
            ]
        return grad(loss(*adapted), weights)

    assert_close(
        compute_meta_gradients(torch.compile(loss, backend="spotweld")),
        compute_meta_gradients(loss),
    )
