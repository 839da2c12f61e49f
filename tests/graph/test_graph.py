"""The builder's simplifications, the verifier, the printer and the sort."""

import math
import random

import pytest
import torch

from spotweld.errors import CompilerError
from spotweld.graph import views
from spotweld.graph.builder import Builder
from spotweld.graph.dtypes import DTYPES, bfloat16, float32, float64, int8, int32, int64
from spotweld.graph.identities import get_constant_value
from spotweld.graph.nodes import Map, Reindex
from spotweld.graph.ordering import sort_topologically
from spotweld.graph.printer import format_graph
from spotweld.graph.verifier import verify
from spotweld.index.shapes import get_contiguous_strides
from spotweld.passes.dead_code import remove_dead_code


@pytest.fixture
def builder():
    return Builder()


def add_input(builder, *shape, dtype=float32):
    return builder.input(shape, get_contiguous_strides(shape), dtype)


def test_equal_nodes_are_shared_but_zeros_keep_their_sign(builder):
    x = add_input(builder, 4)
    assert builder.map("exp", x) is builder.map("exp", x)
    assert builder.constant(0.0, float32) is not builder.constant(-0.0, float32)


def test_only_exact_identities_are_applied(builder):
    x = add_input(builder)
    zero, minus_zero, one = (builder.constant(value, float32) for value in (0.0, -0.0, 1.0))
    assert builder.map("add", x, minus_zero) is builder.map("sub", x, zero) is x
    assert builder.map("mul", one, x) is x
    assert builder.map("add", x, zero).op == Map("add")
    assert builder.map("mul", x, zero).op == Map("mul")
    assert builder.map("sub", x, x).op == Map("sub")


def test_constants_fold_only_through_exactly_rounded_ops(builder):
    tenth = builder.constant(0.1, float32)
    assert get_constant_value(builder.map("mul", tenth, tenth)) == (torch.tensor(0.1) ** 2).item()
    assert get_constant_value(builder.map("exp", tenth)) is None
    big = builder.constant(100, int8)
    assert get_constant_value(builder.map("add", big, big)) == -56


@pytest.mark.parametrize("name", DTYPES)
def test_constants_round_as_eager_does(name):
    rng, dtype = random.Random(0), getattr(torch, name)
    integers = [rng.randrange(-(2**62), 2**62) >> rng.randrange(62) for _ in range(300)]
    assert [DTYPES[name].round(value) for value in integers] == torch.tensor(integers).to(
        dtype
    ).tolist()
    if dtype.is_floating_point:
        floats = [rng.gauss(0, 1) * 10.0 ** rng.randint(-46, 40) for _ in range(300)] + [math.inf]
        expected = torch.tensor(floats, dtype=torch.float64).to(dtype).tolist()
        assert [DTYPES[name].round(value) for value in floats] == expected


def test_a_cast_chain_shortens_only_through_a_wider_type(builder):
    x, count = add_input(builder, 4), add_input(builder, 4, dtype=int32)
    assert builder.cast(builder.cast(x, float64), float32) is x
    assert builder.cast(builder.cast(x, bfloat16), float32) is not x
    assert builder.cast(builder.cast(count, int64), int32) is count
    assert builder.cast(builder.cast(count, float32), int32) is not count


def test_views_compose_and_cancel(builder):
    x = add_input(builder, 6, 4)
    assert views.reshape(builder, views.reshape(builder, x, (2, 12)), (6, 4)) is x
    assert views.permute(builder, views.permute(builder, x, (1, 0)), (1, 0)) is x
    assert views.select(builder, views.broadcast(builder, x, (3, 6, 4)), 0, 2) is x
    twice = views.narrow(builder, views.permute(builder, x, (1, 0)), 0, 1, 2)
    assert isinstance(twice.op, Reindex)
    assert twice.operands == (x,)


@pytest.mark.parametrize("lengths", [(2, 3, 1), (1,) * 6, (1, 5), (1, 1, 4)])
def test_a_split_and_its_concat_cancel(builder, lengths):
    x = add_input(builder, 6, 4)
    starts = [sum(lengths[:index]) for index in range(len(lengths))]
    slices = [views.narrow(builder, x, 0, *span) for span in zip(starts, lengths, strict=True)]
    assert builder.concat(slices, 0) is x
    assert builder.concat(slices[::-1], 0) is not x


def test_dead_code_goes_and_the_rest_prints(builder):
    x = add_input(builder, 2, 3)
    builder.map("sin", x)
    result = builder.materialize(builder.reduce("add", builder.map("exp", x), [1]), (1,))
    assert format_graph(remove_dead_code(builder.finish([result]))).splitlines() == [
        "%0: float32[2, 3] = input[0, (3, 1)]()",
        "%1: float32[2, 3] = exp(%0)",
        "%2: float32[2] = reduce['add', (1,)](%1)",
        "%3: float32[2] = materialize[(1,)](%2)",
        "return %3",
    ]


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "problem"),
    [
        ("add", (5,), float32, r"has shape \[5\]"),
        ("add", (4,), float64, "has dtype"),
        ("xor", (4,), float32, "xor does not accept float32"),
    ],
)
def test_the_verifier_names_the_problem(builder, name, shape, dtype, problem):
    builder.map(name, add_input(builder, 4), add_input(builder, *shape, dtype=dtype))
    with pytest.raises(CompilerError, match=problem):
        verify(builder.finish([]))


def test_the_sort_keeps_the_given_order_where_it_can():
    needs = {"a": "c", "b": "", "c": "", "d": "a"}
    assert sort_topologically("abcd", needs.get) == list("bcad")


def test_the_sort_of_a_subset_follows_paths_outside_it():
    needs = {"a": "x", "x": "y", "y": "b", "b": ""}
    assert sort_topologically("ab", needs.get) == list("ba")


def test_the_sort_visits_nodes_rather_than_paths():
    visited = []

    def get_dependencies(node):
        visited.append(node)
        return range(max(node - 2, 0), node)

    assert sort_topologically([5000, 0], get_dependencies) == [0, 5000]
    assert len(visited) == 5001


def test_the_sort_names_a_cycle():
    needs = {"a": "b", "b": "c", "c": "b"}
    with pytest.raises(CompilerError, match="'b' -> 'c' -> 'b'"):
        sort_topologically("abc", needs.get)
