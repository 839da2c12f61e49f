"""Writes to part of an input: their order with checks, and the work that they take."""

import pytest
import torch
import torch.nn.functional as F
from agreement import check, record_graphs
from saving import Model, save_and_load

from spotweld import pipeline
from spotweld.index.shapes import estimate_volume

WRITES = {
    "index_copy": lambda cache, index: cache.index_copy_(0, index, torch.ones(2, 3)),
    "index_add": lambda cache, index: cache.index_add_(0, index, torch.ones(2, 3)),
    "slice": lambda cache, index: cache[2:4].fill_(1),
    "reshaped": lambda cache, index: cache.view(-1).index_fill_(0, index, 1),
    "whole": lambda cache, index: cache.add_(1),
}
# Each raises for `ids` of [0, 7], and not for [1, 2].
CHECKS = {
    "lookup": lambda ids: torch.arange(5.0)[ids],
    "reduced lookup": lambda ids: torch.arange(5.0).gather(0, ids).sum(),
    "division": lambda ids: 12 // ids,
    "cholesky": lambda ids: torch.linalg.cholesky(ids.float().diag()),
    "library": lambda ids: torch.linalg.cholesky(ids.float().repeat(5).diag()),
}


def assert_unchanged_after_failure(function, reference):
    cache, expected, index = torch.zeros(16, 3), torch.zeros(16, 3), torch.tensor([0, 1])
    with pytest.raises((IndexError, RuntimeError)):
        function(cache, (torch.tensor([0, 7]), index))
    assert not cache.any()
    args = torch.tensor([1, 2]), index
    torch.testing.assert_close(function(cache, args), reference(expected, args))
    torch.testing.assert_close(cache, expected)


def make_function(check_name, write_name):
    def check_then_write(cache, args):
        result = CHECKS[check_name](args[0])
        WRITES[write_name](cache, args[1])
        return result + cache.sum()

    return check_then_write


@pytest.mark.parametrize(
    ("check_name", "write_name"),
    [*((name, "index_copy") for name in CHECKS), *(("lookup", name) for name in [*WRITES][1:])],
)
def test_no_write_follows_a_failed_check(check_name, write_name):
    function = make_function(check_name, write_name)
    assert_unchanged_after_failure(torch.compile(function, backend="spotweld"), function)


@pytest.mark.parametrize("check_name", ["lookup", "cholesky"])
def test_no_write_follows_a_failed_check_when_saved(tmp_path, check_name):
    function = make_function(check_name, "index_copy")
    args = torch.zeros(16, 3), (torch.tensor([1, 2]), torch.tensor([0, 1]))
    program = save_and_load(tmp_path, Model(lambda _, *args: function(*args)), args)
    assert_unchanged_after_failure(program, function)


def test_no_write_at_an_index_from_a_failed_lookup():
    def fill_rows(cache, args):
        return cache.index_fill_(0, torch.arange(3, 8)[args[0]], 1).sum()

    assert_unchanged_after_failure(torch.compile(fill_rows, backend="spotweld"), fill_rows)


def test_no_write_follows_a_failed_write():
    def write_twice(cache, args):
        first_result = torch.zeros(5).index_fill_(0, args[0], 1)
        return cache.index_fill_(0, args[1], 1).sum() + first_result

    assert_unchanged_after_failure(torch.compile(write_twice, backend="spotweld"), write_twice)


LAYER_WRITES = {
    "index_copy": lambda layer, index, x: layer.index_copy_(1, index, x),
    "index_put": lambda layer, index, x: layer.__setitem__((slice(None), index), x),
    "slice": lambda layer, index, x: layer[:, 3:4].copy_(x),
    "accumulated": lambda layer, index, x: layer[:, 3:4].add_(x),
    "transposed": lambda layer, index, x: layer.transpose(0, 1).index_copy_(
        0, index, x.transpose(0, 1)
    ),
    "flattened": lambda layer, index, x: layer.view(-1, 8).index_copy_(0, index + 500, x[0]),
}


def count_largest_task(function, *args, **settings):
    """Checks `function` against eager, and returns the trip count of its largest loop nest."""
    with record_graphs() as graphs:
        check(function, *args, **settings)
    plans = map(pipeline.plan_graph, graphs)
    return max(
        estimate_volume(t.shape) for plan in plans for ts in plan.tasks.by_node.values() for t in ts
    )


@pytest.mark.parametrize("name", LAYER_WRITES)
@pytest.mark.parametrize("is_split", [False, True])
def test_a_stacked_cache_is_not_copied(name, is_split):
    def decode(x, index, *caches):
        for layer in range(3):
            keys, values = (cache[layer] for cache in caches) if is_split else caches[0][layer]
            LAYER_WRITES[name](keys, index, x.sin())
            LAYER_WRITES[name](values, index, x.cos())
            x = x + F.scaled_dot_product_attention(x, keys[:, :16], values[:, :16])
        return x

    caches = torch.randn(2, 3, 2, 512, 8) if is_split else torch.randn(1, 3, 2, 2, 512, 8)
    args = torch.randn(2, 1, 8), torch.tensor([3]), *(cache.clone() for cache in caches)
    assert count_largest_task(decode, *args) <= 2 * 16 * 8


def test_a_library_call_reads_a_stacked_cache_in_place():
    def decode(x, index, cache):
        for layer in range(3):
            x = x + cache[layer].index_copy_(0, index, x)[:4].sin().sum(0)
        return x

    args = torch.randn(1, 8), torch.tensor([3]), torch.randn(3, 512, 8)
    assert count_largest_task(decode, *args, library="sin", options={"library_ops": ["sin"]}) <= 32


def test_a_flattened_cache_is_not_copied():
    def write(x, index, cache):
        cache.view(-1, 8).index_copy_(0, index, x)
        return cache[0, :2] * 2

    args = torch.randn(2, 8), torch.tensor([1, 700]), torch.randn(64, 16, 8)
    assert count_largest_task(write, *args) <= 16


def test_values_from_before_a_write_keep_the_old_elements():
    def read_and_write(cache, index):
        first = cache[0] * 2
        cache[0].index_fill_(0, index, 1)
        second, snapshot = cache[0].flip(0) + 1, cache[1].clone()
        cache[0].index_add_(0, index, cache[0, :2].clone())
        cache[1].index_copy_(0, index, first[2:4])
        return first + second + cache[0], snapshot + cache[1], snapshot

    check(read_and_write, torch.randn(20, 6, 4), torch.tensor([1, 3]), identical=True)
