"""Every family of ops, forward and backward, through each interface. The worst come first."""

import itertools
import random
import sys

import torch

import spotweld
from benchmarks.cases import applications  # noqa: F401
from benchmarks.cases.families import FAMILIES, Shapes
from benchmarks.options import add_seconds, add_selection
from benchmarks.timing import assert_agrees, format_summary, time_interleaved

ELEMENTS = {"small": 4_000, "medium": 500_000, "large": 12_000_000}
INTERFACES = ("static", "dynamic", "trace")


def make_backward_step(function, args):
    """Returns a function that computes the gradients of `function`, or None if there are none."""
    output = torch.utils._pytree.tree_leaves(function(*args))[0]
    if not output.requires_grad:
        return None
    seed = torch.randn_like(output)

    def step(*args):
        output = torch.utils._pytree.tree_leaves(function(*args))[0]
        return torch.autograd.grad(output, [arg for arg in args if arg.requires_grad], seed)

    return step


def build_timed_functions(function, args, interface, is_backward, baselines):
    """Returns the callables to time: eager, each backend in `baselines`, and last Spotweld."""
    torch._dynamo.reset()
    dynamic = interface == "dynamic"
    runs = [
        function,
        *(torch.compile(function, backend=backend, dynamic=dynamic) for backend in baselines),
    ]
    if interface == "trace":
        return None if is_backward else [*runs, spotweld.trace(function, *args)]
    runs.append(torch.compile(function, backend="spotweld", dynamic=dynamic))
    if not is_backward:
        return runs
    steps = []
    for run in runs:
        torch.manual_seed(-1)  # A gradient equal to the input could cancel to nothing.
        steps.append(make_backward_step(run, args))
    return steps if all(steps) else None


def add_options(parser):
    parser.add_argument("--seed", type=int, default=random.randrange(10_000))
    add_selection(parser, "--sizes", ELEMENTS, ["medium"])
    add_selection(parser, "--interfaces", INTERFACES)
    add_selection(parser, "--passes", ["forward", "backward"])
    parser.add_argument("--only", nargs="*", default=[""], help="parts of family names")
    parser.add_argument("--inductor", action="store_true", help="time it too; it compiles slowly")
    add_seconds(parser, 0.15)


def run(options):
    names = [name for name in FAMILIES if any(part in name for part in options.only)]
    ratios, times, failures = {}, {}, []
    for case in itertools.product(names, options.sizes, options.interfaces, options.passes):
        name, size, interface, direction = case
        function, inputs = FAMILIES[name]
        torch.manual_seed(options.seed)
        args = inputs(Shapes(random.Random(f"{options.seed}{name}"), ELEMENTS[size]))
        for tensor in args:
            tensor.requires_grad_(direction == "backward" and tensor.is_floating_point())
        runs = build_timed_functions(
            function, args, interface, direction == "backward", ["inductor"] * options.inductor
        )
        if runs:
            label = f"{name}, {', '.join(case[1:])}"
            try:
                assert_agrees(runs[-1], runs[0], args)
            except AssertionError as error:
                failures.append(f"{label}: {error}")
            *baseline_seconds, seconds = time_interleaved(runs, args, options.seconds)
            ratios[label], times[label] = (
                min(baseline_seconds) / seconds,
                (seconds, list(args[0].shape)),
            )
    for label in sorted(ratios, key=ratios.get):
        print(f"{ratios[label]:6.2f}x {times[label][0] * 1e6:9.1f} us  {label} {times[label][1]}")
    print(f"seed {options.seed}, {len(ratios)} cases: {format_summary(ratios)}")
    sys.exit("\n".join(failures) or None)
