"""Random matmuls, attention and convolutions, each checked and timed beside eager.

A tensor is printed as its sizes, and then its strides unless it is contiguous. With the same other
options, --only runs a case again by its index.
"""

import random
import sys

import torch

import spotweld
from benchmarks.cases.products import DTYPES, KINDS, sample_case
from benchmarks.options import add_seconds, add_selection, add_trace
from benchmarks.timing import format_summary, time_interleaved

# The largest difference from eager, as a fraction of the largest result. Integers must be equal.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
WORST_SHOWN = 15


def add_options(parser):
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", type=int, help="the indices of the cases to run")
    add_selection(parser, "--kinds", KINDS)
    add_selection(parser, "--dtypes", DTYPES)
    parser.add_argument("--gflop", type=float, default=4, help="the maximum work in one case")
    add_trace(parser)
    add_seconds(parser, 0.1)


def compile_case(case, options):
    torch._dynamo.reset()
    if options.trace and not case.is_dynamic:
        return spotweld.trace(case.function, *case.args)
    return torch.compile(case.function, backend="spotweld", dynamic=case.is_dynamic)


def check(function, case):
    actual, expected = function(*case.args), case.function(*case.args)
    max_magnitude = max(float(expected.abs().max()), 1)
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=TOLERANCE.get(expected.dtype, 0) * max_magnitude
    )


def run(options):
    ratios, lines, failures = {}, {}, []
    print(f"{'ratio':>7} {'eager, us':>10} {'ours, us':>10} {'GFLOP/s':>8}  case")
    for case_index in options.only or range(options.count):
        generator = random.Random(f"{options.seed} {case_index}")
        case = sample_case(generator, options.kinds, options.dtypes, options.gflop * 1e9)
        label = f"#{case_index} {case.description}{' dynamic' * case.is_dynamic}"
        try:
            check(function := compile_case(case, options), case)
        except Exception as error:
            failures.append(f"{label}: {type(error).__name__}: {error}")
            print(f"{'FAILED':>38}  {label}", flush=True)
            continue
        eager_seconds, seconds = time_interleaved(
            [case.function, function], case.args, options.seconds
        )
        ratios[label] = eager_seconds / seconds
        times = f"{eager_seconds * 1e6:10.1f} {seconds * 1e6:10.1f}"
        lines[label] = (
            f"{ratios[label]:6.2f}x {times} {case.operations / seconds / 1e9:8.1f}  {label}"
        )
        print(lines[label], flush=True)
    if ratios:
        print(
            "\nThe worst:", *map(lines.get, sorted(ratios, key=ratios.get)[:WORST_SHOWN]), sep="\n"
        )
        print(f"seed {options.seed}, {len(ratios)} cases: {format_summary(ratios)}")
    sys.exit("\n".join(failures) or None)
