"""Times the fusion workloads in eager PyTorch, Inductor and Spotweld, in one run."""

import torch

import spotweld
from benchmarks.cases.workloads import SIZES, WORKLOADS
from benchmarks.options import add_selection, add_trace
from benchmarks.timing import (
    assert_agrees,
    format_summary,
    time_first_call,
    time_interleaved,
    use_empty_caches,
)


def time_steady_state(options, function, args):
    """Returns the seconds per call of `function` in eager, Inductor and Spotweld."""
    torch._dynamo.reset()
    inductor, compiled = (
        torch.compile(function, backend=backend, dynamic=options.dynamic)
        for backend in ("inductor", "spotweld")
    )
    compiled = spotweld.trace(function, *args) if options.trace else compiled
    assert_agrees(compiled, function, args)
    return time_interleaved([function, inductor, compiled], args, seconds=1)


def time_first_calls(options, function, args):
    """Returns the seconds until the first result of `function` from Inductor and from Spotweld."""
    return [time_first_call(function, backend, args)[0] for backend in ("inductor", "spotweld")]


def save_chart(times, path):
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    ratios = {name: min(baselines) / seconds for name, (*baselines, seconds) in times.items()}
    names = sorted(ratios, key=ratios.get)
    figure, axes = plt.subplots(figsize=(7.5, 5.5), layout="constrained")
    axes.bar_label(
        axes.barh(names, [ratios[name] for name in names], color="#2a6f97"), fmt="%.1fx", padding=3
    )
    axes.axvline(1, color="#c1121f", linewidth=1)
    axes.set_xlabel("Spotweld's speed, as a multiple of the faster of eager and Inductor")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def add_options(parser):
    parser.add_argument("--size", default="medium", choices=SIZES)
    parser.add_argument("--rows", type=int, help="a row count in place of --size")
    add_selection(parser, "--only", WORKLOADS)
    parser.add_argument("--dynamic", action="store_true", help="compile for symbolic sizes")
    add_trace(parser)
    parser.add_argument("--first-call", action="store_true", help="time compiling instead")
    parser.add_argument("--chart", help="a file to draw the ratios in; needs matplotlib")


def run(options):
    measure = time_first_calls if options.first_call else time_steady_state
    columns = ["eager", "inductor", "spotweld"][options.first_call :]
    print(f"{'microseconds':22}", *(f"{name:>12}" for name in columns))
    times = {}
    with use_empty_caches():
        # Imports and probes of the toolchain happen once in a process, so they are left out.
        time_first_calls(options, lambda x: (x.sin() + 1).softmax(0), [torch.randn(99)])
        for name in options.only:
            torch.manual_seed(0)
            *baseline_seconds, spotweld_seconds = times[name] = measure(
                options, *WORKLOADS[name](options.rows or SIZES[options.size])
            )
            print(
                f"{name:22}",
                *(f"{seconds * 1e6:12.1f}" for seconds in times[name]),
                f"{min(baseline_seconds) / spotweld_seconds:7.2f}x",
                flush=True,
            )
    print(
        format_summary(
            {name: min(baselines) / seconds for name, (*baselines, seconds) in times.items()}
        )
    )
    if options.chart:
        save_chart(times, options.chart)
