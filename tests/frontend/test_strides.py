"""Tracing gives every value eager's strides, even along dimensions of size 1."""

import random

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_agrees, check
from fuzz_programs import NAMES
from fuzzing import draw_program
from torch._subclasses import FakeTensorMode

from spotweld.frontend.capture.decompositions import use_eager_semantics
from spotweld.torch_internals.dispatch import use_python_dispatcher


def test_every_value_of_random_programs():
    compared = 0
    for seed in range(400):
        program, mode = draw_program(random.Random(seed), product_share=0), FakeTensorMode()
        real = {f"x{n}": tensor.detach() for n, tensor in enumerate(program.make_arguments())}
        fake = {name: mode.from_tensor(tensor) for name, tensor in real.items()}
        for line in program.lines:
            exec(line, dict(NAMES), real)
            with use_eager_semantics(), mode, use_python_dispatcher():
                exec(line, dict(NAMES), fake)
        for name in (name for name, tensor in real.items() if tensor.numel() > 1):
            assert fake[name].stride() == real[name].stride(), f"{name} of {program}"
            compared += 1
    assert compared > 2000


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_dimension_of_size_one_decides_the_order_of_a_later_concat(dynamic, needs_grad):
    def function(x, y):
        minimum = torch.where(x >= y, y, x)
        return torch.cat([minimum, minimum * 2], 3)

    x = torch.randn(24)[::2].view(1, 1, 1, 12).permute(1, 3, 0, 2).requires_grad_(needs_grad)
    y = torch.randn(3).as_strided((1, 1, 1, 1), (3, 3, 3, 3))
    check(function, x, y, dynamic=dynamic)


@pytest.mark.parametrize("columns", [4, 5, 9])
def test_between_equal_strides_the_sizes_decide(columns):
    check(lambda x, y: x.unfold(1, 3, 1) * y, torch.randn(6, columns), torch.randn(1).double())


def test_layouts_of_unpooling_draws_and_batch_norm_that_updates():
    def function(x, indices, mean, variance):
        pixel_losses = F.nll_loss(x, indices[:, 0] % 3, reduction="none")
        normalized = F.batch_norm(x.mT, mean, variance, training=True)
        return F.max_unpool2d(x, indices, 2), torch.normal(x, x.abs()), pixel_losses, normalized

    x = torch.randn(2, 4, 5, 3).permute(0, 3, 1, 2)
    indices = torch.arange(20).view(4, 5).expand(2, 3, 4, 5).mT.contiguous().mT
    check(function, x, indices, torch.zeros(3), torch.ones(3), library="max_unpool2d normal")


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_that_are_contiguous_whatever_the_operand(dynamic):
    def function(x):
        draws = torch.poisson(x.detach()), F.rrelu(x - 0.5, training=True)
        return F.logsigmoid(x), torch.isin(x, x[0]), F.rrelu(x - 0.5), draws

    compiled = torch.compile(function, backend="spotweld", dynamic=dynamic)
    assert_agrees(compiled, function, [torch.rand(5, 7).t().requires_grad_(dynamic)])


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_parameter_on_the_right_of_a_comparison_sets_the_strides(requires_grad):
    weight = torch.nn.Parameter(torch.arange(15.0).view(5, 3), requires_grad)

    def function(x):
        return (
            x < weight,
            x <= weight,
            x > weight,
            x >= weight,
            x == weight,
            x != weight,
            x * weight,
        )

    check(function, torch.arange(15.0).view(3, 5).t())
