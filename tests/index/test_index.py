"""The index rules, against brute-force enumeration."""

import itertools
import math
import operator
import random

import pytest

from spotweld.index import algebra, shapes
from spotweld.index.expr import Axis, get_lower_bound, get_upper_bound, make_axis, make_symbol

ROWS, COLUMNS = make_symbol(0, 2, math.inf, 5), make_symbol(1, 1, math.inf, 3)
EXTENTS = [2, 3, 4, 6, ROWS, COLUMNS, ROWS * COLUMNS, ROWS + 1]
DIVISORS = [1, 2, 3, 4, 6, 12, ROWS, COLUMNS, ROWS * COLUMNS, ROWS + 1, 2 * ROWS]
OPERATIONS = [
    (operator.add, operator.add, None),
    (operator.add, operator.add, None),
    (operator.sub, operator.sub, None),
    (operator.mul, operator.mul, DIVISORS),
    (algebra.floor_divide, operator.floordiv, DIVISORS),
    (algebra.modulo, operator.mod, DIVISORS),
    (algebra.minimum, min, None),
    (algebra.maximum, max, None),
]


def evaluate(index, point):
    return eval(repr(index), {repr(variable): value for variable, value in point.items()})


def draw(rng, axes, depth):
    """Returns a random simplified expression, and a function that evaluates it unsimplified."""
    if depth == 0:
        leaf = rng.choice([*axes, *axes, rng.randint(-5, 7), ROWS])
        return leaf, lambda point: evaluate(leaf, point)
    build, compute, seconds = rng.choice(OPERATIONS)
    left, left_value = draw(rng, axes, depth - 1)
    if seconds:
        size = rng.choice(seconds)
        return build(left, size), lambda point: compute(left_value(point), evaluate(size, point))
    right, right_value = draw(rng, axes, rng.randrange(depth))
    return build(left, right), lambda point: compute(left_value(point), right_value(point))


def enumerate_points(axes):
    for sizes in ({ROWS: 2, COLUMNS: 1}, {ROWS: 3, COLUMNS: 2}):
        for positions in itertools.product(*(range(evaluate(loop.extent, sizes)) for loop in axes)):
            yield sizes | dict(zip(axes, positions, strict=True))


@pytest.mark.parametrize("seed", range(8))
def test_simplified_expressions_keep_their_values_and_ranges(seed):
    rng = random.Random(seed)
    for _ in range(120):
        axes = [make_axis(axis_id, rng.choice(EXTENTS)) for axis_id in range(2)]
        index, value_at = draw(rng, axes, rng.randint(1, 5))
        recombined, step = algebra.simplify_divmod(index), algebra.get_stride(index, axes[0])
        is_nonnegative, is_inside = algebra.is_nonnegative(index), algebra.is_in_range(index, ROWS)
        for point in enumerate_points(axes):
            value = value_at(point)
            assert evaluate(index, point) == evaluate(recombined, point) == value, index
            assert get_lower_bound(index) <= value <= get_upper_bound(index), index
            assert value >= 0 or not is_nonnegative, index
            assert 0 <= value < point[ROWS] or not is_inside, index
            if step is not None:
                first = value_at(point | {axes[0]: 0})
                assert value == first + point[axes[0]] * evaluate(step, point), index


@pytest.mark.parametrize("shape", [(2, 3, 4), (ROWS, 4, COLUMNS), (3, ROWS + 1, 2), (1, 5, 1)])
def test_a_reshape_and_its_inverse_cancel(shape):
    strides, axes = shapes.get_contiguous_strides(shape), shapes.get_axes(shape)
    position = make_axis(7, math.prod(shape))
    assert shapes.compute_offset(shapes.unflatten(position, shape), strides) is position
    assert shapes.unflatten(shapes.compute_offset(axes, strides), shape) == axes


def test_equal_expressions_are_one_object():
    row = make_axis(0, ROWS)
    assert (row + 1) * (ROWS + 2) is row * ROWS + 2 * row + ROWS + 2
    assert row + ROWS - row is ROWS
    assert row - row == 0


def test_an_axis_splits_to_remove_a_division():
    channel = make_axis(0, 8 * ROWS)
    group = algebra.floor_divide(channel, 8)
    simpler = algebra.substitute(group, shapes.find_simplifying_split(group))
    assert isinstance(simpler, Axis)
    assert simpler.extent is ROWS


def test_the_truth_of_a_symbol_is_an_error():
    with pytest.raises(TypeError, match="not known at compile time"):
        bool(ROWS)
