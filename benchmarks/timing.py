"""Timing and checking, shared by the benchmarks."""

import os
import random
import statistics
import tempfile
import time
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def time_interleaved(functions, args=(), seconds=0.6, synchronize=lambda: None):
    """Returns the seconds per call of each of `functions`.

    Batches of calls run in shuffled order for `seconds`, and the lowest quintile is reported.
    """

    def time_batch(function, calls):
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function(*args)
        synchronize()
        return (time.perf_counter() - start) / calls

    counts = [
        max(1, int(0.003 / min(time_batch(function, 1) for _ in range(3))))
        for function in functions
    ]
    samples, end = [[] for _ in functions], time.perf_counter() + seconds
    while time.perf_counter() < end or len(samples[0]) < 5:
        for index in random.sample(range(len(functions)), len(functions)):
            functions[index](*args)  # The previous function has left the caches cold.
            samples[index].append(time_batch(functions[index], counts[index]))
    return [sorted(times)[len(times) // 5] for times in samples]


def time_first_call(function, backend, args):
    """Returns the seconds until the first result with `backend`, and the compiled function."""
    torch._dynamo.reset()
    start = time.perf_counter()
    compiled = torch.compile(function, backend=backend)
    compiled(*args)
    return time.perf_counter() - start, compiled


@contextmanager
def use_empty_caches():
    with tempfile.TemporaryDirectory() as directory:
        names = ("SPOTWELD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
        with mock.patch.dict(os.environ, {name: os.path.join(directory, name) for name in names}):
            yield


def assert_agrees(compiled, function, args):
    """Checks `compiled` against `function` with a loose tolerance. The tests use a strict one."""

    def collect_results(run):
        copies = tree_map_only(torch.Tensor, _copy, args)
        torch.manual_seed(0)
        leaves = tree_leaves((run(*copies), copies))
        return [leaf.detach().double() for leaf in leaves if isinstance(leaf, torch.Tensor)]

    for actual, expected in zip(collect_results(compiled), collect_results(function), strict=True):
        assert (actual - expected).norm() <= 1e-2 * expected.norm(), (
            "the result differs from eager's"
        )


def _copy(tensor):
    copy = torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )
    return copy.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def format_summary(ratios):
    worst = min(ratios, key=ratios.get)
    mean = statistics.geometric_mean(ratios.values())
    return f"geomean {mean:.2f}x, worst {ratios[worst]:.2f}x ({worst})"
