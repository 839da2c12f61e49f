"""Bags, distances, counts, stencils and special functions."""

import math

import mpmath
import pytest
import torch
import torch.nn.functional as F
from agreement import check
from saving import Model, save_and_load
from torch import special

import spotweld

IDS = torch.tensor([[3, 0, 3], [1, 1, 4], [0, 0, 0], [2, 4, 1]])
CASES = {
    "bag_sum": lambda x: F.embedding_bag(IDS, x, mode="sum", padding_idx=0),
    "bag_mean": lambda x: F.embedding_bag(IDS.int(), x, mode="mean", padding_idx=0),
    "bag_weighted": lambda x: F.embedding_bag(IDS, x, mode="sum", per_sample_weights=IDS / 3),
    "cdist": lambda x: [torch.cdist(x, x[:3] * 2, p) for p in (1, 2, math.inf)],
    "cdist_of_many": lambda x: [torch.cdist(y, y + 3) for y in (x.view(-1, 3), x.view(-1, 12))],
    "logcumsumexp": lambda x: (x.logcumsumexp(0), (x * 20).logcumsumexp(1)),
}


@pytest.mark.parametrize("name", CASES)
def test_with_gradient(name):
    check(CASES[name], torch.randn(30, 24, requires_grad=True))


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_the_gradient_of_unequal_bags(mode):
    def function(table, offsets):
        return F.embedding_bag(IDS.flatten(), table, offsets, mode=mode, padding_idx=1)

    table = torch.randn(5, 7, requires_grad=True)
    check(function, table, torch.tensor([0, 2, 2, 9, 12]), library="_embedding_bag")


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_the_gradient_of_grid_sample(mode, padding):
    grid = torch.rand(2, 5, 6, 2) * 2.6 - 1.3
    grid[0, 0, :3] = torch.tensor([[-1.0, 1], [1, 0.3], [0.2, -1]])
    args = torch.randn(2, 3, 4, 7, requires_grad=True), grid.requires_grad_()
    check(lambda x, grid: F.grid_sample(x, grid, mode, padding, align_corners=True), *args)


def test_logcumsumexp_of_special_values():
    x = torch.tensor([-math.inf, -math.inf, 1, 1e30, math.inf, math.inf, 0, math.nan, 2, 3])
    check(lambda x: x.logcumsumexp(0), x)


def test_counting():
    ids, weights = torch.randint(9, (200,)), torch.randn(200)
    compiled = check(
        lambda i, w: (i.bincount(), (i + 1).bincount(w, 20) * 2),
        ids,
        weights,
        library="_assert_scalar",
    )
    assert compiled(ids * 5, weights)[0].equal((ids * 5).bincount())
    with pytest.raises(RuntimeError, match="non-negative"):
        compiled(ids - 1, weights)
    check(lambda x: [x.view(20, 10).nonzero_static(size=n) for n in (7, 300)], ids)


def test_saved_counting(tmp_path):
    args = torch.randint(9, (200,)), torch.randn(200)
    program = save_and_load(tmp_path, Model(lambda _, ids, weights: ids.bincount(weights)), args)
    torch.testing.assert_close(program(*args), torch.bincount(*args))


def test_searching_with_a_sorter():
    edges = torch.randn(3, 11)
    check(
        lambda edges, sorter, x: torch.searchsorted(edges, x, sorter=sorter),
        edges,
        edges.argsort(),
        edges.T.T + 0.1,
    )


def test_pdist_and_frexp():
    check(lambda x: (F.pdist(x), F.pdist(x, 1)), torch.randn(77, 3))
    x = torch.tensor([0.0, -0.0, 1e-42, -0.7, 1, 3e38, math.inf, math.nan])
    check(lambda x: (x.frexp(), x.double().frexp()), x, identical=True)


SPECIAL = (
    "erfinv ndtri bessel_j0 bessel_j1 bessel_y0 bessel_y1 modified_bessel_k0 modified_bessel_k1"
)
SPECIAL += " scaled_modified_bessel_k0 scaled_modified_bessel_k1"
FUNCTIONS = {name: getattr(special, name) for name in SPECIAL.split()}
FUNCTIONS |= {f"polygamma_{n}": lambda x, n=n: x.polygamma(n) for n in (0, 1, 2, 5)}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_special_functions_against_float64(name):
    x = torch.cat(
        (torch.logspace(-30, 4, 999), 1 - torch.logspace(-7, 0, 99), torch.rand(999) * 20)
    )
    x = torch.cat((x, -x[-999:], -x[999:1098], torch.tensor([0, 1, math.nan])))
    function = FUNCTIONS[name]
    actual = torch.compile(lambda x: function(x), backend="spotweld")(x)
    expected = function(x.double())
    if name.startswith("bessel"):
        # Eager's Bessel functions have errors of 8e-7, even in float64.
        exact, is_defined = getattr(mpmath, f"bessel{name[-2]}"), expected.isfinite()
        expected[is_defined] = expected.new_tensor(
            [float(exact(int(name[-1]), point)) for point in x[is_defined].tolist()]
        )
    # The oscillating functions have zeros, near which only their absolute error is small.
    atol = 1e-7 if name.startswith(("bessel", "polygamma")) else 1e-38
    torch.testing.assert_close(actual, expected.float(), rtol=1e-6, atol=atol, equal_nan=True)


@pytest.mark.parametrize("shape", [(70, 64), (3, 33, 101), (9, 9)])
def test_steps_of_a_stencil(shape):
    def run_steps(u):
        for _ in range(3):
            padded = F.pad(u, (2, 1))
            u = (
                u.roll(1, -1)
                + u.roll(-1, -1)
                + u.roll(1, 0)
                + padded[..., :-3]
                - padded[..., 3:] * u
            )
        return u

    check(run_steps, x := torch.randn(shape), identical=True)
    assert len(spotweld.explain(run_steps, x).kernels) <= 4
