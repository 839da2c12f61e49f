"""Threads, forked and spawned processes, and memory over many compiles and calls."""

import collections
import functools
import gc
import multiprocessing
import os
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_identical
from torch.testing import assert_close
from torch.utils.data import DataLoader

import spotweld

# SPOTWELD_SOAK=1 makes the memory growth tests long.
COMPILES, CALLS = (1000, 100_000) if os.environ.get("SPOTWELD_SOAK") else (20, 10_000)
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="fork is safe only on Linux")


def normalized(x):
    return F.gelu(x).softmax(-1), x.sum(), x.var(0)


def compile_through(interface, function, *args):
    if interface == "trace":
        return spotweld.trace(function, *args)
    return torch.compile(function, backend="spotweld", fullgraph=True)


@pytest.fixture(params=["compile", "trace"])
def interface(request):
    return request.param


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_many_threads_call_one_program(interface):
    # Large enough that kernels release the GIL.
    inputs = [torch.randn(1500, 1000) for _ in range(4)]
    program = compile_through(interface, normalized, inputs[0])
    expected_results = [program(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        for results, expected in zip(
            pool.map(program, inputs * 5), expected_results * 5, strict=True
        ):
            assert_close(results, expected, rtol=0, atol=0)


def test_a_failure_in_one_thread_stays_there(interface):
    table = torch.randn(9, 2000)
    program = compile_through(interface, lambda rows: table[rows].exp(), torch.zeros(2000).long())

    def is_rejected(row):
        try:
            assert_close(program(torch.full((2000,), row))[-1], table[row].exp())
        except IndexError:
            return True
        return False

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(is_rejected, [1, 99] * 8)) == [False, True] * 8


def test_threads_compile_while_others_run_eagerly(interface):
    def compile_and_compare(width):
        x = torch.randn(3, width)
        for _ in range(3):
            assert_close(compile_through(interface, normalized, x)(x), normalized(x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(compile_and_compare, range(2, 6)))


def test_the_thread_count_may_change_between_calls(interface):
    x = torch.randn(700, 1001)
    program = compile_through(interface, normalized, x)
    expected_results = program(x)
    for count in (1, 3, 7):
        torch.set_num_threads(count)
        for actual, expected in zip(program(x), expected_results, strict=True):
            assert_identical(actual, expected)


@needs_fork
def test_forked_loader_workers_run_old_programs_and_compile_new_ones(interface):
    rows = list(torch.randn(4, 700, 1001))
    old = compile_through(interface, normalized, rows[0])
    old(rows[0])

    def collate(x):
        return old(x)[0], compile_through(interface, lambda x: x.sin() * 2, x)(x)

    settings = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    loader = DataLoader(rows, batch_size=None, collate_fn=collate, **settings)
    for x, actual in zip(rows, loader, strict=True):
        assert_close(actual, (normalized(x)[0], x.sin() * 2))


def compile_and_check():
    x = torch.randn(700, 1001)
    for interface in ("compile", "trace"):
        assert_close(compile_through(interface, normalized, x)(x)[0], normalized(x)[0])


def test_a_spawned_process_compiles():
    child = multiprocessing.get_context("spawn").Process(target=compile_and_check, daemon=True)
    child.start()
    child.join(300)
    assert child.exitcode == 0


def list_bounded_caches():
    memo = type(functools.cache(id))
    memos = (value for value in gc.get_objects() if type(value) is memo)
    return [cache for cache in memos if cache.cache_parameters()["maxsize"]]


def is_watched(kind):
    packages = ("spotweld.", "llvmlite.", "torch.fx.graph")
    return issubclass(kind, torch.Tensor) or str(kind.__module__).startswith(packages)


@pytest.fixture
def census():
    """Counts the test's tensors, FX graphs and objects of the compiler outside bounded caches.

    Older objects are frozen, so that collections and counts do not go through them.
    """
    gc.unfreeze()
    old_caches = list_bounded_caches()
    gc.freeze()

    def count():
        for cache in old_caches + list_bounded_caches():
            cache.cache_clear()
        del cache  # A graph may have its own cache, which would keep the graph alive.
        while gc.collect():
            pass
        kinds = collections.Counter(map(type, gc.get_objects()))
        return collections.Counter({kind: kinds[kind] for kind in filter(is_watched, kinds)})

    return count


def test_the_census_sees_a_leak(census):
    before, leaked = census(), torch.ones(1)
    assert census() - before == {type(leaked): 1}


def test_code_and_memory_go_with_their_programs(interface, census):
    x = torch.randn(4, 33)

    def compile_many(start):
        for index in range(start, start + COMPILES // 2):
            torch.compiler.reset()
            compile_through(interface, lambda x, n=index: (x * (n + 0.5)).softmax(-1), x)(x)
        torch.compiler.reset()
        return census()

    before = compile_many(0)
    assert not compile_many(COMPILES) - before


def test_a_training_graph_goes_with_its_function(census):
    x = torch.randn(4, 33, requires_grad=True)

    def compile_many(start):
        for index in range(start, start + COMPILES // 4):
            torch.compiler.reset()
            torch.compile(lambda x, n=index: (x * n).sin().sum(), backend="spotweld")(x).backward()
        torch.compiler.reset()
        return census()

    before = compile_many(2)
    # AOTAutograd itself keeps two fake tensors of each joint graph, with any backend.
    assert set(compile_many(COMPILES) - before) <= {torch._subclasses.FakeTensor}


def test_calls_leave_nothing_behind(interface):
    def update(total, x):
        return total.add_(x).softmax(-1)

    args = torch.zeros(4, 33), torch.randn(4, 33)
    program = compile_through(interface, update, *args)
    program(*args)
    counts = [sys.getrefcount(tensor) for tensor in args]

    def measure_memory_after(calls):
        for _ in range(calls):
            program(*args)
        sys._clear_type_cache()  # It keeps the names of attributes that were looked up.
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = measure_memory_after(1000)
        assert measure_memory_after(CALLS) - before < CALLS / 10
    finally:
        tracemalloc.stop()
    assert [sys.getrefcount(tensor) for tensor in args] == counts
