"""Sorting and selection: eager's order, for NaN, zeros and ties too."""

import functools
import math

import pytest
import torch
from agreement import assert_identical, check
from saving import Model, save_and_load

import spotweld

SPECIAL = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 0.0, -0.0, 1, 1e-42])


def make_tied_values(*shape, dtype=torch.float32):
    """Returns a tensor of `shape` with many ties, and special values if `dtype` is a float."""
    x = torch.randint(-9, 9, shape).float()
    if dtype.is_floating_point:
        x = torch.where(torch.rand(shape) < 0.2, SPECIAL[torch.randint(len(SPECIAL), shape)], x)
    return x.to(dtype)


def apply_sorts(x):
    sort = functools.partial(torch.sort, stable=True)
    return sort(x), sort(x, descending=True), sort(-x).values, sort(x.flip(1)).indices


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int8], ids=str
)
def test_sort_is_stable_at_every_length(dtype):
    compiled = check(
        apply_sorts, make_tied_values(3, 41, dtype=dtype), identical=True, dynamic=True
    )
    for length in [*range(2, 70), 127, 128, 129, 1000, 4097]:
        x = make_tied_values(3, length, dtype=dtype)
        for actual, expected in zip(
            *map(torch.utils._pytree.tree_leaves, (compiled(x), apply_sorts(x))), strict=True
        ):
            assert_identical(actual, expected)


def test_sort_keeps_the_extreme_integers():
    for dtype in (torch.int32, torch.int64):
        limits = torch.iinfo(dtype)
        x = torch.tensor([limits.max, limits.min, 0, -1], dtype=dtype)[torch.randint(4, (2, 300))]
        check(lambda x: (apply_sorts(x), x.topk(5).values, x.topk(5, largest=False).values), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("largest", [True, False])
def test_topk_is_the_start_of_a_stable_sort(dtype, largest):
    compiled = torch.compile(
        lambda x, k: x.topk(k, largest=largest), backend="spotweld", dynamic=True
    )
    for length, k in [(500, 7), (64, 8), (65, 2), (3000, 300), (3001, 40), (100, 99), (9999, 11)]:
        ramp = torch.arange(length, dtype=dtype)
        zeros = torch.where(torch.rand(length) < 0.5, 0.0, -0.0)
        rows = [
            *make_tied_values(3, length),
            torch.randn(length),
            ramp,
            -ramp,
            zeros,
            ramp * math.nan,
        ]
        x = torch.stack([row.to(dtype) for row in rows])
        for actual, expected in zip(
            compiled(x, k), x.sort(descending=largest, stable=True), strict=True
        ):
            assert_identical(actual, expected[:, :k])


CASES = {
    "dimensions": lambda x: (x.sort(0), x.sort(1), x.mT.sort(), x[:1].sort(0), x[0, 0, 0].sort()),
    "topk": lambda x: (x.topk(3), x.topk(1, 0), x.topk(2, 1, largest=False), x.topk(0)),
    "kthvalue": lambda x: (x.kthvalue(2), x.kthvalue(5, 1, keepdim=True).values),
    "median": lambda x: (x.median(), x.median(1), x.median(0).values, x.median(2).values),
    "nanmedian": lambda x: (x.log().nanmedian(), x.where(x > -1, math.nan).nanmedian(2)),
    "quantile": lambda x: x.quantile(0.3, -1),
    "nucleus": lambda x: x.softmax(-1).sort(descending=True).values.cumsum(-1) < 0.9,
    "gaps": lambda x: x.sort().values.diff() * x[..., 1:],
    "padded": lambda x: torch.nn.functional.pad(x.topk(4).values, (2, 1)) + 1,
    "across_rows": lambda x: x.sort().values.sum(0),
    "twice": lambda x: (x.sort().values + x.exp()).sort().indices.argsort(stable=True),
    "reshaped": lambda x: x.sin().flatten(1).topk(6).values.view(4, 2, 3).amax(1),
    "after_a_product": lambda x: (x.flatten(0, 1) @ x.flatten(0, 1).T.cos()).topk(3),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_agrees(name, requires_grad):
    check(CASES[name], torch.randn(4, 9, 40, requires_grad=requires_grad and name != "nanmedian"))


@pytest.mark.parametrize("length", [2, 3, 6, 9, 13, 25, 32, 33, 96, 129, 1001])
def test_median_and_mode_of_awkward_rows(length):
    x = make_tied_values(200, length)
    check(lambda x: (x.median(1), x.T.median(0).values + 0, x.kthvalue(2).values + 0), x)
    check(lambda x: x.median(1), x.double().nan_to_num(), identical=True)
    check(lambda x: (x.nanmedian(1).values, x.nan_to_num().mode().values), x)
    check(lambda x: (x.mode().values, x.median(1)), make_tied_values(50, length, dtype=torch.int32))


def test_eager_picks_among_likely_ties():
    check(lambda x: x.topk(3), make_tied_values(5, 40, dtype=torch.bfloat16), library="topk")
    check(lambda x: x.topk(3, sorted=False).values, torch.randn(5, 40), library="topk")


def test_neighbours_are_found_without_storing_distances():
    def find_nearest(queries, points):
        squares, indices = (queries[:, None] - points).square().sum(-1).topk(8, largest=False)
        return squares.sqrt(), indices

    args = torch.randn(100, 3), torch.randn(700, 3)
    check(find_nearest, *args)
    (kernel,) = spotweld.explain(find_nearest, *args).kernels
    assert kernel.loops.count("parallel") == 1


def test_saved_programs_sort_rows_of_any_length(tmp_path):
    def function(_, x, y):
        return x.sort(descending=True, stable=True), y.topk(3), y.median(0)

    args = make_tied_values(70_000), torch.randn(6, 50)
    results = save_and_load(tmp_path, Model(function), args)(*args)
    for actual, expected in zip(results, function(None, *args), strict=True):
        for index in range(2):
            assert_identical(actual[index], expected[index])


def make_rows_with_nan(length):
    rows = torch.randint(4, (300, length)).float()
    return rows.masked_fill(torch.rand_like(rows) < 0.25, torch.nan)


@pytest.mark.parametrize("length", [3, 12, 40])
def test_mode_with_nan(length):
    check(lambda x: x.mode(0).values + 1, make_rows_with_nan(length).T)


def test_mode_with_nan_gives_eagers_indices():
    check(lambda x: x.mode(keepdim=True), make_rows_with_nan(7))


@pytest.mark.parametrize("length", [1, 3, 16])
def test_mode_with_nan_when_saved(tmp_path, length):
    rows = make_rows_with_nan(length)
    program = save_and_load(tmp_path, Model(lambda _, x, y: tuple(x.mode())), (rows, None))
    torch.testing.assert_close(program(rows, None), tuple(rows.mode()), equal_nan=True)
