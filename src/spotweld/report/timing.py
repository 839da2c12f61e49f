"""Times kernels and their baselines: memory copies, and the processor's peak FLOP rate."""

from __future__ import annotations

import ctypes
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from spotweld.codegen.cpu.products.peak import CHAINS, generate_peak_module
from spotweld.codegen.machine import get_host_machine
from spotweld.runtime.loader import Library

Result = TypeVar("Result")

_REPEATS = 9
_PEAK_STEPS = 1_000_000


def time_call(
    device: str, function: Callable[..., Result], *arguments: Any
) -> tuple[Result, float]:
    """Returns the result of `function(*arguments)`, and the seconds until `device` has finished."""
    wait = (lambda _: None) if device == "cpu" else torch.cuda.synchronize
    wait(device)
    start = time.perf_counter()
    result = function(*arguments)
    wait(device)
    return result, time.perf_counter() - start


def measure_copy_seconds(device: str, traffic: int) -> float:
    """Returns the seconds for a copy on `device` that reads and writes `traffic` bytes in total."""
    # Bandwidth depends on which cache the data fits in, so each size is measured by itself.
    source = torch.ones(max(traffic // 8, 1), dtype=torch.int32, device=device)
    target = torch.zeros_like(source)
    return statistics.median(time_call(device, target.copy_, source)[1] for _ in range(_REPEATS))


def measure_peak_flops() -> float:
    """Returns the peak float32 operations per second of all of PyTorch's threads."""
    lanes, threads = get_host_machine().vector_bits // 32, torch.get_num_threads()
    library = Library(
        get_host_machine().compile_to_object(generate_peak_module("float", lanes)), ["spin"]
    )
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library.get_address("spin"))
    buffers = [(ctypes.c_float * (CHAINS * lanes))() for _ in range(threads)]
    with ThreadPoolExecutor(threads) as pool:

        def run_all_threads() -> None:
            list(pool.map(spin, buffers, [_PEAK_STEPS] * threads))

        seconds = min(time_call("cpu", run_all_threads)[1] for _ in range(_REPEATS))
    return 2 * threads * _PEAK_STEPS * CHAINS * lanes / seconds
