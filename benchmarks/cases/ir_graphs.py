"""Graph shapes that have made fusing compilers quadratic or exponential.

They are built directly in the IR, so that they can be far larger than tracing allows.
"""

import torch

from spotweld.graph import views
from spotweld.graph.builder import Builder
from spotweld.graph.dtypes import float32, int32
from spotweld.graph.nodes import Call, CallKind, Operand
from spotweld.index.algebra import modulo
from spotweld.index.shapes import get_axes, get_contiguous_strides

SHAPES = {}


def register_shape(grow):
    def build(nodes):
        builder = Builder()
        return builder.finish(
            [materialize_contiguous(builder, output) for output in grow(builder, nodes)]
        )

    SHAPES[grow.__name__] = build
    return build


def add_input(builder, *sizes, dtype=float32):
    return builder.input(sizes, get_contiguous_strides(sizes), dtype)


def materialize_contiguous(builder, node):
    return builder.materialize(node, get_contiguous_strides(node.shape))


def scale_node(builder, node, factor):
    return builder.map("mul", node, builder.constant(factor, node.dtype, node.shape))


def reduce_and_broadcast_rows(builder, name, node):
    reduced = builder.reduce(name, node, [1])
    return builder.reindex(reduced, node.shape, get_axes(node.shape)[:1])


@register_shape
def fibonacci(builder, nodes):
    """Every value feeds the next two, so the number of paths is exponential."""
    a, b = add_input(builder, 64, dtype=int32), add_input(builder, 64, dtype=int32)
    for _ in range(nodes):
        a, b = b, builder.map("add", a, b)
    return [b]


@register_shape
def wide_chunk(builder, nodes):
    pieces = nodes // 4
    x, y = add_input(builder, 4, pieces * 16), add_input(builder, 4, pieces * 16)
    sums, products = builder.map("add", x, y), builder.map("mul", x, y)
    total = views.narrow(builder, sums, 1, 0, 16)
    for piece in range(pieces):
        left = views.narrow(builder, sums, 1, piece * 16, 16)
        right = views.narrow(builder, products, 1, (pieces - 1 - piece) * 16, 16)
        total = builder.map("add", total, builder.map("sub", left, right))
    return [total]


@register_shape
def siblings(builder, nodes):
    count = nodes // 6
    x = add_input(builder, count, 16)
    rows = (
        views.narrow(builder, views.select(builder, x, 0, i), 0, 0, 10 + i % 5)
        for i in range(count)
    )
    return [
        builder.reduce("add", scale_node(builder, row, i + 2), [0]) for i, row in enumerate(rows)
    ]


@register_shape
def softmax_chain(builder, nodes):
    x = add_input(builder, 8, 48)
    for _ in range(nodes // 9):
        exponential = builder.map(
            "exp", builder.map("sub", x, reduce_and_broadcast_rows(builder, "maximum", x))
        )
        probability = builder.map(
            "div", exponential, reduce_and_broadcast_rows(builder, "add", exponential)
        )
        x = builder.map("sub", x, scale_node(builder, probability, 0.1))
    return [x]


@register_shape
def stencil_chain(builder, nodes):
    u = add_input(builder, 256)
    (position,) = get_axes(u.shape)
    for _ in range(nodes // 4):
        rolled = [builder.reindex(u, u.shape, (modulo(position + by, 256),)) for by in (1, -1)]
        u = scale_node(builder, builder.map("add", *rolled), 0.5)
    return [u]


@register_shape
def recurrence(builder, nodes):
    """Matmuls split the graph into many identical groups."""
    count = nodes // 12
    steps, weight = add_input(builder, count, 4, 32), add_input(builder, 32, 64)
    state = total = views.select(builder, steps, 0, 0)
    for step in range(count):
        product = Call(
            torch.mm, (Operand(0), Operand(1)), {}, (64, 1), CallKind.PRODUCT, has_effects=True
        )
        projection = builder.add(
            product, [materialize_contiguous(builder, state), weight], (4, 64), float32
        )
        gate, candidate = (views.narrow(builder, projection, 1, start, 32) for start in (0, 32))
        candidate = builder.map(
            "tanh", builder.map("add", candidate, views.select(builder, steps, 0, step))
        )
        change = builder.map(
            "mul", builder.map("sigmoid", gate), builder.map("sub", candidate, state)
        )
        state = builder.map("add", state, change)
        total = builder.map("add", total, state)
    return [total]
