"""Planning does near-linear work, counted in function calls rather than timed."""

import sys

import pytest
import torch
from agreement import check

from benchmarks.cases.ir_graphs import SHAPES, add_input, materialize_contiguous
from spotweld import pipeline
from spotweld.errors import GraphTooLargeError
from spotweld.graph.builder import Builder
from spotweld.graph.dtypes import int64
from spotweld.index.expr import make_lookup
from spotweld.index.shapes import get_axes
from spotweld.kernel.building import build_kernels


def count_calls(function, graph):
    count = 0

    def count_call(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(count_call)
    try:
        function(graph)
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("name", SHAPES)
def test_work_grows_with_the_graph(name):
    small, large = (count_calls(pipeline.plan_graph, SHAPES[name](nodes)) for nodes in (2000, 8000))
    assert large <= 4 * 1.2 * small


def gather_chain(builder, steps):
    """i = i[i]"""
    index = add_input(builder, 64, dtype=int64)
    for _ in range(steps):
        safe = builder.map("and", index, builder.constant(63, int64, index.shape))
        index = builder.reindex(index, index.shape, (make_lookup(0, 64),), lookups=[safe])
    return [materialize_contiguous(builder, index)]


def growing_cache(builder, steps):
    """Each step appends a row, and needs all the rows so far in memory."""
    rows = row = add_input(builder, 1, 16)
    results = []
    for _ in range(steps):
        row = builder.map("exp", row)
        rows = builder.concat([rows, row], 0)
        results.append(materialize_contiguous(builder, rows))
    return results


def growing_sum(builder, steps):
    """Each step appends a function of the sum of the rows so far."""
    rows = add_input(builder, 1, 16)
    for _ in range(steps):
        total = builder.map("tanh", builder.reduce("add", rows, [0]))
        rows = builder.concat([rows, builder.reindex(total, (1, 16), get_axes((1, 16))[1:])], 0)
    return [materialize_contiguous(builder, rows)]


@pytest.mark.parametrize("grow", [gather_chain, growing_cache, growing_sum])
def test_work_to_build_kernels_grows_with_the_steps_of_a_loop(grow):
    def build(steps):
        builder = Builder()
        plan = pipeline.plan_graph(builder.finish(grow(builder, steps)))
        build_kernels(plan, lambda device: pipeline.get_target(device).granularity)

    small, large = (count_calls(build, steps) for steps in (128, 384))
    assert large <= 3 * 1.2 * small


def test_long_chains_of_gathers_and_growing_concats_agree_with_eager():
    def function(index, row):
        rows, results = row, []
        for step in range(70):
            index = index[index] if step < 12 else index
            pieces = [rows, row + step] if step % 5 else [row * step, rows, row]
            rows = torch.cat(pieces, 1)
            results += [rows] if step % 7 < 3 else []
        return index, rows.amax(1), results

    torch.manual_seed(0)
    check(function, torch.randperm(101), torch.randn(3, 2), identical=True)


def test_too_large_a_graph_is_refused_before_any_pass(monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_NODES", 500)
    monkeypatch.setattr(pipeline, "PASSES", None)
    with pytest.raises(GraphTooLargeError, match="1,003 nodes, and Spotweld takes at most 500"):
        pipeline.plan_graph(SHAPES["fibonacci"](1000))
