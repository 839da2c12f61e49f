"""Times the workloads on a GPU beside eager and Inductor.

For the large size it also gives each kernel's share of the bandwidth of a plain copy. A kernel's
bytes are those of its tensors, each counted once if read and once if written.
"""

import sys
import time

import torch
from torch.utils._pytree import tree_map_only

from benchmarks.cases.workloads import SIZES, WORKLOADS
from benchmarks.options import add_seconds, add_selection
from benchmarks.timing import (
    assert_agrees,
    format_summary,
    time_first_call,
    time_interleaved,
    use_empty_caches,
)
from spotweld import pipeline
from spotweld.frontend.backend import compile_graph_module
from spotweld.index.shapes import estimate_volume
from spotweld.kernel.regions import Kernel, estimate_trip_count
from spotweld.kernel.terms import Load
from spotweld.runtime.program import Program

_REPEATS = 20


def synchronize():
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def time_function(function):
    """Returns the seconds per call of `function`, queued back to back to time only the device."""
    function()
    samples = []
    for _ in range(3):
        synchronize()
        start = time.perf_counter()
        for _ in range(_REPEATS):
            function()
        synchronize()
        samples.append((time.perf_counter() - start) / _REPEATS)
    return min(samples)


def measure_copy_bandwidth(device):
    """Returns the bytes read and written per second on `device`, for a copy beyond any cache."""
    source = torch.ones(1 << 26, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / time_function(lambda: target.copy_(source))


def count_bytes_moved(kernel):
    """Returns the bytes that `kernel` accesses, less partial results, which are not essential."""
    writes = {write.target for region in kernel.regions for write in region.writes}
    reads = {term for r in kernel.regions for sweep in r.sweeps for term in sweep.iterate_terms()}
    moved = 0
    for accesses in (reads, writes):
        elements = {}
        for term in accesses:
            if isinstance(term.op, Load) and (tensor := term.op.buffer.tensor):
                elements[tensor] = elements.get(tensor, 0) + estimate_trip_count(tuple(term.axes))
        moved += sum(
            min(n, estimate_volume(tensor.shape)) * tensor.dtype.bytes
            for tensor, n in elements.items()
        )
    return moved


def time_kernels(function, args):
    """Returns (kernel, seconds) for each kernel of `function`, timed within its program."""
    timings = []

    def observe(compilation, program):
        kernels = [step for step in compilation.steps if isinstance(step, Kernel)]

        def wrap_launch(module, device, kernel_index, launch):
            def run(*addresses):
                timings.append((kernels[kernel_index], time_function(lambda: launch(*addresses))))
                return 0

            return run

        program.run = Program(compilation.compiled_module, wrap_launch).run

    token = pipeline.observer.set(observe)
    try:
        with use_empty_caches():
            time_first_call(function, compile_graph_module, args)
    finally:
        pipeline.observer.reset(token)
    return timings


def measure(name, size, options, bandwidth):
    """Prints a line, and returns the speedups over `options.rival`: steady state and first call."""
    torch.manual_seed(0)
    function, args = WORKLOADS[name](SIZES[size])
    args = tree_map_only(torch.Tensor, lambda tensor: tensor.to(options.device), args)
    rival_start, _ = time_first_call(function, options.rival, args)
    spotweld_start, compiled = time_first_call(function, compile_graph_module, args)
    rival = torch.compile(function, backend=options.rival)
    assert_agrees(compiled, function, args)
    times = time_interleaved([function, rival, compiled], args, options.seconds, synchronize)
    columns = "".join(f"{seconds * 1e6:11.1f}" for seconds in times)
    line = f"{name:22}{columns}{times[1] / times[2]:8.2f}x{rival_start:9.2f}{spotweld_start:9.2f}"
    for kernel, seconds in time_kernels(function, args) if size == "large" else ():
        line += f"  {count_bytes_moved(kernel) / seconds / bandwidth:4.0%}"
    print(line, flush=True)
    return times[1] / times[2], rival_start / spotweld_start


def add_options(parser):
    add_selection(parser, "--sizes", SIZES, ["large", "medium", "small"])
    add_selection(parser, "--only", WORKLOADS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rival", default="inductor", help="a torch.compile backend")
    add_seconds(parser, 0.3)


def run(options):
    if options.device.startswith("cuda"):
        if not torch.cuda.is_available():
            sys.exit("PyTorch finds no GPU")
        torch.cuda.set_device(torch.device(options.device).index or 0)
        print(torch.cuda.get_device_name(), end=", ")
    bandwidth = measure_copy_bandwidth(options.device)
    print(f"torch {torch.__version__}, copy {bandwidth / 1e9:.0f} GB/s")
    with use_empty_caches():
        # Neither side's first call should pay for starting Dynamo, or the rival's workers.
        for backend in (options.rival, compile_graph_module):
            time_first_call(lambda x: x.cos() + 1, backend, [torch.ones(9, device=options.device)])
        for size in options.sizes:
            heads = "".join(f"{head:>11}" for head in ("eager", options.rival, "spotweld"))
            print(
                f"\n{size + ', in us':22}{heads}{'ratio':>9}{'first calls, s':>18}  share of copy"
            )
            results = {name: measure(name, size, options, bandwidth) for name in options.only}
            for index, metric in enumerate(("speed", "first call")):
                ratios = {name: result[index] for name, result in results.items()}
                print(f"{metric} against {options.rival}: {format_summary(ratios)}")
