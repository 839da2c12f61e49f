"""What was fused, what was not, and why."""

from __future__ import annotations

import collections
import functools
import html
import os
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from spotweld.errors import SaveError
from spotweld.frontend.export.exported_module import ExportedModule, wrap_program
from spotweld.frontend.export.preparation import Prepared, UnsupportedOpsError
from spotweld.report.entries import Step
from spotweld.report.page import format_page
from spotweld.report.recording import Invocation, ObservedCall
from spotweld.report.text import format_text
from spotweld.report.timing import measure_copy_seconds, measure_peak_flops
from spotweld.torch_internals.settings import disable_subnormal_flushing

Timings = Sequence[tuple[Step, float]]


def explain(
    function: Callable[..., Any] | ExportedModule | ExportedProgram, /, *args: Any, **kwargs: Any
) -> Report:
    """Compiles and runs `function(*args, **kwargs)`, and reports on it.

    If a result needs a gradient, the backward pass runs too. The call runs on copies, so the
    arguments, parameters, buffers, gradients and random generators stay as they were.

    An exported program runs on its example inputs if it is given none, without gradients, and
    the report says what would keep `spotweld.save` from saving it.
    """
    if isinstance(function, ExportedModule | ExportedProgram):
        return _explain_exported(function, args, kwargs)
    function_name = getattr(function, "__name__", type(function).__name__)
    return Report(function_name, Invocation(function, args, kwargs))


def _explain_exported(exported: ExportedModule | ExportedProgram, args: Any, kwargs: Any) -> Report:
    program = exported.variants[0].program if isinstance(exported, ExportedModule) else exported
    if not (args or kwargs):
        args, kwargs = program.example_inputs or ((), {})
    obstacles = []
    try:
        with disable_subnormal_flushing():
            Prepared(wrap_program(exported))
    except UnsupportedOpsError as error:
        obstacles = error.obstacles
    except SaveError as error:
        obstacles = [str(error)]
    call = Invocation(torch.no_grad()(program.module()), args, kwargs)
    return Report("ExportedProgram", call, obstacles)


class Report:
    """The result of `explain`. It prints as a table, and a notebook shows it as an HTML page."""

    def __init__(self, name: str, call: Invocation, obstacles: list[str] | None = None):
        self._name, self._call = name, call
        self._recording = recording = ObservedCall(call).record()
        self.obstacles = recording.obstacles = obstacles
        self.graphs = list(recording.runs)
        self.graph_breaks = recording.breaks
        self.compile_seconds = dict(recording.seconds)
        # These two have an entry for each run, so the body of a loop is there many times.
        self.kernels = [kernel for kernel, _ in recording.launches]
        self.library_calls = recording.library_calls
        self.promotions = recording.promotions
        self.refusals = recording.refusals

    def measure(self, repeats: int = 7) -> Report:
        """Runs each graph repeatedly, and sets the times of the kernels and the library calls."""
        original, repeated = self._recording, ObservedCall(self._call, repeats).record()
        self._set_times(original.launches, repeated.launches)
        self._set_times(original.calls, repeated.calls)
        copy, peak = functools.cache(measure_copy_seconds), functools.cache(measure_peak_flops)
        for kernel in dict.fromkeys(self.kernels):
            kernel.copy_seconds = copy(kernel.kernel.device, kernel.bytes_moved)
            if kernel.flops and kernel.seconds:
                kernel.share_of_peak = kernel.flops / kernel.seconds / peak()
        return self

    def _set_times(self, original: Timings, measured: Timings) -> None:
        samples: dict[Step, list[float]] = collections.defaultdict(list)
        for step, seconds in measured:
            samples[step].append(seconds)
        steps = list(dict.fromkeys(step for step, _ in original))
        if [step.name for step in samples] != [step.name for step in steps]:
            raise RuntimeError(f"{self._name} no longer runs the kernels and calls of this report")
        for step, times in zip(steps, samples.values(), strict=True):
            step.seconds = statistics.median(times)

    def html(self) -> str:
        return format_page(self._name, self._recording)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML file that needs no other, and no network."""
        Path(path).write_text(self.html(), encoding="utf-8")

    def __repr__(self) -> str:
        return format_text(self._name, self._recording)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and script away from the notebook's.
        style = "width: 100%; height: 40rem; border: 0"
        page = html.escape(self.html())
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'
