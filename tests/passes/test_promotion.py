"""Promotion never changes a result, and does change the code."""

import math
import random
from unittest import mock

import pytest
import torch
from observation import list_kernels, record_compilations

from spotweld import pipeline
from spotweld.codegen.cpu.generate import HostTarget
from spotweld.codegen.machine import Machine
from spotweld.graph import views
from spotweld.graph.builder import Builder
from spotweld.graph.dtypes import float32
from spotweld.graph.nodes import Reduce
from spotweld.index.shapes import get_axes, get_contiguous_strides
from spotweld.passes.promote_nan_checks import promote_nan_checks

SIDE = 12
SHAPE = (SIDE, SIDE)
WITHOUT_PROMOTION = tuple(
    graph_pass for graph_pass in pipeline.PASSES if graph_pass is not promote_nan_checks
)


def make_random_graph(rng):
    """Every value is square, so that a wrong axis still gives a valid program."""
    builder = Builder()
    values = [builder.input(SHAPE, get_contiguous_strides(SHAPE), float32)]
    zero, (row, column) = builder.constant(0, float32, SHAPE), get_axes(SHAPE)

    def pick_value():
        return rng.choice(values[-3:] + values[:1])

    def add_reduction(name, value=None):
        value, kind = value or pick_value(), rng.random()
        if kind < 0.1:
            return views.broadcast(builder, builder.reduce(name, value, [0, 1]), SHAPE)
        if kind < 0.2:
            value = views.narrow(builder, value, 1, 1, SIDE - 1)
        result = builder.reduce(name, value, [int(rng.random() < 0.85)])
        return builder.reindex(result, SHAPE, (row if rng.random() < 0.85 else column,))

    steps = [
        lambda: add_reduction(rng.choice(["maximum", "minimum"])),
        lambda: add_reduction("add"),
        lambda: builder.map("add", pick_value(), add_reduction("add")),
        lambda: builder.map(
            rng.choice(["add", "sub", "mul", "maximum", "pow"]), pick_value(), pick_value()
        ),
        lambda: builder.map(rng.choice(["abs", "neg", "exp"]), pick_value()),
        lambda: builder.map(
            "where",
            builder.map(rng.choice(["lt", "eq", "ne"]), pick_value(), pick_value()),
            pick_value(),
            zero,
        ),
        lambda: views.permute(builder, pick_value(), (1, 0)),
        lambda: views.reshape(
            builder,
            views.permute(builder, views.reshape(builder, pick_value(), (SIDE, 3, 4)), (0, 2, 1)),
            SHAPE,
        ),
        lambda: views.read_or(builder, pick_value(), (row, column + 1), zero),
    ]
    values.append(steps[0]())
    for _ in range(rng.randint(2, 7)):
        values.append(rng.choice(steps + steps[1:4])())
    return builder.finish([builder.materialize(values[-1], get_contiguous_strides(SHAPE))])


def test_random_graphs_give_equal_results_with_and_without_it():
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    specials = torch.tensor([math.nan, math.nan, math.inf, -math.inf, 0.0, -0.0])
    promoted = 0
    while promoted < 120:
        graph = make_random_graph(rng)
        ops = [node.op for node in pipeline.simplify(graph).nodes]
        if not any(isinstance(op, Reduce) and op.name.startswith("quick") for op in ops):
            continue
        promoted += 1
        with_promotion = pipeline.compile_graph(graph)
        with mock.patch.object(pipeline, "PASSES", WITHOUT_PROMOTION):
            without_promotion = pipeline.compile_graph(graph)
        for share in (0.01, 0.01, 0.03, 0.03, 0.1, 0.9):
            x = torch.randint(-2, 3, SHAPE, generator=generator).float()
            special_values = specials[torch.randint(len(specials), SHAPE, generator=generator)]
            x = torch.where(torch.rand(SHAPE, generator=generator) < share, special_values, x)
            torch.testing.assert_close(
                with_promotion.run([x]), without_promotion.run([x]), rtol=0, atol=0, equal_nan=True
            )


@pytest.mark.parametrize(
    ("function", "checks"),
    [
        (lambda x: x.amax(1), True),
        (lambda x: x.amax(1) + x.sum(1), False),
        (lambda x: x.softmax(1), False),
        (lambda x: x.log_softmax(1), False),
        (lambda x: torch.nn.functional.cross_entropy(x, torch.arange(8)), False),
    ],
)
def test_the_code_has_no_nan_test(function, checks):
    torch._dynamo.reset()
    with record_compilations() as recorded:
        torch.compile(function, backend="spotweld")(torch.randn(8, 1024))
    haswell = Machine("x86_64-unknown-linux-gnu", "haswell", frozenset({"64bit", "avx2", "fma"}))
    assembly = HostTarget(haswell).generate_listing(list_kernels(recorded)[0]).assembly
    assert "vmaxps" in assembly
    assert ("vcmpunordps" in assembly) == checks
