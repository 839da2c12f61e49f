"""Prints a region as pseudocode."""

from __future__ import annotations

from collections.abc import Sequence

from spotweld.graph.identities import get_constant_value
from spotweld.graph.nodes import Constant, Iota, Map
from spotweld.index.expr import Axis
from spotweld.kernel.regions import Region, get_same_sweep_operands
from spotweld.kernel.terms import Fold, Load, Term, walk


def format_region(region: Region) -> str:
    printer = _Printer(region)
    lines = [f"parallel {_format_loops(region.outer)}"]
    lines += [f"in order {_format_loops(region.serial)}"] if region.serial else []
    for sweep in region.sweeps:
        lines.append(f"  sweep {_format_loops(sweep.axes)}")
        shown = [
            term
            for term in walk(sweep.needs, below=get_same_sweep_operands)
            if term not in sweep.folds
        ]
        shown = [
            term
            for term in shown
            if get_same_sweep_operands(term) or isinstance(term.op, Load | Iota)
        ]
        for term in (*shown, *sweep.folds):
            lines.append(
                f"    {printer.get_name(term)}: {term.dtype} = {printer.format_expression(term)}"
            )
        for target, value, mask, _ in sweep.writes:
            condition = "" if get_constant_value(mask) else f" if {printer.get_name(mask)}"
            lines.append(
                f"    {printer.format_expression(target)} = {printer.get_name(value)}{condition}"
            )
    return "\n".join(lines)


def _format_loops(axes: Sequence[Axis]) -> str:
    return ", ".join(f"{axis} < {axis.extent}" for axis in axes) or "once"


class _Printer:
    def __init__(self, region: Region):
        self._names: dict[Term, str] = {}
        self._buffers = {
            buffer: f"{'scratch' if buffer.is_scratch else 'buffer'}{index}"
            for index, buffer in enumerate(region.collect_buffers())
        }

    def get_name(self, term: Term) -> str:
        if isinstance(term.op, Constant):
            return term.op.literal_text
        return self._names.setdefault(term, f"v{len(self._names)}")

    def format_expression(self, term: Term) -> str:
        op, operands = term.op, ", ".join(map(self.get_name, term.operands))
        lookups = f" with k = ({operands})" if operands else ""
        if isinstance(op, Load):
            margins = "".join(f" if {margin} >= 0" for margin in op.margins)
            return f"{self._buffers[op.buffer]}[{op.offset}]{margins}{lookups}"
        if isinstance(op, Iota):
            return f"{op.expression}{' >= 0' * (term.dtype.kind == 'bool')}{lookups}"
        if isinstance(op, Constant):
            return op.literal_text
        if isinstance(op, Fold) and op.is_product:
            return f"product({operands})"
        kind = "" if isinstance(op, Map) else "scan " if op.is_running else "reduce "
        return f"{kind}{op.name}({operands})"
