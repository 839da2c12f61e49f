"""Several reductions of one input, whose loops share some axes and not others."""

import random

import pytest
import torch
from agreement import assert_identical

import spotweld

VIEWS = [
    lambda x, dim: x,
    lambda x, dim: x.repeat_interleave(3, dim),
    lambda x, dim: x.repeat_interleave(4, dim),
    lambda x, dim: torch.stack([x, x], dim),
    lambda x, dim: torch.cat([x, x], dim),
    lambda x, dim: x.transpose(0, dim),
    lambda x, dim: x.flip(dim),
    lambda x, dim: x.unfold(dim, 2, 1),
    lambda x, dim: x.reshape(x.shape[::-1]),
]
USES = [
    lambda x, reduced, dims: reduced,
    lambda x, reduced, dims: x - reduced,
    lambda x, reduced, dims: (x - reduced).amax(dims),
    lambda x, reduced, dims: reduced.cumsum(-1),
    lambda x, reduced, dims: reduced.sort()[0],
]


def assert_exact(function, shape):
    x = torch.randint(-9, 9, shape).float()
    assert_identical(spotweld.trace(function, x)(x), function(x))


@pytest.mark.parametrize("dims", [(0, 1, 2), (0, 1, 2, 3)])
def test_a_joined_loop_keeps_its_length_when_another_sweep_joins_it_again(dims):
    def function(x):
        repeated = x.repeat_interleave(3, 2)
        return repeated - repeated.sum(dims, True), repeated - repeated.amax(dims, True)

    assert_exact(function, (6, 5, 8, 4))


@pytest.mark.parametrize("seed", range(40))
def test_random_reductions(seed):
    rng = random.Random(seed)
    shape = rng.choices([2, 3, 4, 5, 8, 24], k=rng.randint(2, 4))
    views = [(rng.choice(VIEWS), rng.randrange(len(shape))) for _ in range(rng.randint(1, 2))]
    reductions = [torch.sum, torch.amax, torch.amin]
    parts = [[*map(rng.choice, (views, reductions, USES))] for _ in range(rng.randint(2, 4))]
    retained_dims = rng.choice([slice(0), slice(1), slice(1, 2), slice(-1, None)])

    def compute_result(x, view, reduce, use):
        x = view[0](x, view[1])
        dims = [dim for dim in range(x.ndim) if dim not in range(x.ndim)[retained_dims]]
        return use(x, reduce(x, dims, True), dims)

    assert_exact(lambda x: [compute_result(x, *part) for part in parts], shape)
