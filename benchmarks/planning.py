"""Time and memory of the passes and the planner, on graphs of 1,000 to 100,000 nodes."""

import gc
import time
import tracemalloc

from benchmarks.cases.ir_graphs import SHAPES
from benchmarks.options import add_selection
from spotweld.pipeline import plan_graph


def time_planning(graph):
    """Returns the seconds to plan `graph`, as the minimum of three runs."""
    times = []
    for _ in range(3):
        gc.collect()
        start = time.perf_counter()
        plan_graph(graph)
        times.append(time.perf_counter() - start)
    return min(times)


def measure_planning_megabytes(graph):
    gc.collect()  # Also empties the free lists, whose objects would go uncounted.
    tracemalloc.start()
    plan_graph(graph)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 2**20


def add_options(parser):
    add_selection(parser, "--only", SHAPES)
    parser.add_argument("--nodes", nargs="*", type=int, default=[1_000, 10_000, 100_000])
    parser.add_argument("--no-memory", action="store_true", help="tracing memory is slow")


def run(options):
    for name in options.only:
        before = None
        for nodes in options.nodes:
            graph = SHAPES[name](nodes)
            now = (
                time_planning(graph),
                1 if options.no_memory else measure_planning_megabytes(graph),
            )
            line = f"{name:14} {len(graph.nodes):7} nodes {now[0]:7.3f} s"
            line += "" if options.no_memory else f" {now[1]:7.1f} MiB"
            if before:
                line += f"   time x{now[0] / before[0]:.1f}"
                line += "" if options.no_memory else f", memory x{now[1] / before[1]:.1f}"
            print(line, flush=True)
            before = now
