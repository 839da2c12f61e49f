"""Cold start, warm start and steady speed of whole models, each in a separate process."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.cases.models import MODELS, make_step_function
from benchmarks.options import add_selection
from benchmarks.timing import format_summary, time_interleaved, use_empty_caches


def measure(name, backend):
    """Returns the seconds until model `name`'s first result, and `backend`'s speedup over eager."""
    torch.manual_seed(0)
    function, args = MODELS[name]()
    eager = make_step_function(function)
    expected = eager(*args)
    start = time.perf_counter()
    compiled = make_step_function(function, backend)
    results = compiled(*args)
    first = time.perf_counter() - start
    for actual, reference in zip(results, expected, strict=True):
        assert (actual - reference).norm() <= 1e-4 * reference.norm() + 1e-7, (
            "the result differs from eager's"
        )
    eager_seconds, seconds = time_interleaved([eager, compiled], args, seconds=2)
    return first, eager_seconds / seconds


def measure_in_new_process(*args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *args).result()


def add_options(parser):
    add_selection(parser, "--only", MODELS)


def run(options):
    ratios = {"cold start": {}, "warm start": {}, "speed": {}}
    for name in options.only:
        rows = []
        for backend in ("inductor", "spotweld"):
            with use_empty_caches():
                (cold, _), (warm, speed) = (measure_in_new_process(name, backend) for _ in range(2))
            print(
                f"{name:12} {backend:9} cold {cold:6.2f} s, warm {warm:5.2f} s, {speed:.2f}x eager",
                flush=True,
            )
            rows.append((cold, warm, speed))
        inductor_row, spotweld_row = rows
        ratios["cold start"][name], ratios["warm start"][name] = (
            inductor_row[0] / spotweld_row[0],
            inductor_row[1] / spotweld_row[1],
        )
        ratios["speed"][name] = spotweld_row[2] / max(inductor_row[2], 1)
    for metric, model_ratios in ratios.items():
        print(f"{metric}: {format_summary(model_ratios)}")
