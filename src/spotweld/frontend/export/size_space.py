"""The dynamic sizes of a program, and the search for values that its variants do not cover."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy

from spotweld.frontend.export.formulas import (
    evaluate_at_points,
    evaluate_formula,
    format_formula,
    get_variables,
    join_conditions,
    walk_leaves,
)
from spotweld.program.saved.scalars import Formula

Point = tuple[int, ...]  # A value for each variable.
# No address space holds a tensor with a longer dimension.
MAX_SIZE = 2**47
MAX_VARIANTS = 32
# After this many variants that each fix a size, tracing is taken to fix it at every value.
_MAX_FIXED_VALUES = 6
# The search skips arguments with more elements, unless the example's have a quarter as many.
_MAX_SEARCHED_ELEMENTS = 2**26
# It tries this many values of one variable from 0 on, and this many for each pair of variables.
_LINE_LENGTH, _PLANE_LENGTH = 4100, 18
_MAX_CORNERS = 20_000


class Variable(NamedTuple):
    name: str
    lower: int
    upper: int
    example: int


@dataclass
class SizeSpace:
    """`shapes` has, for each flat argument, its sizes as formulas in `variables`.

    An integer argument has one size, which is its value, and any other argument has none.
    """

    variables: list[Variable]
    shapes: list[list[Formula]]
    integer_arguments: set[int]

    @property
    def example(self) -> Point:
        return tuple(variable.example for variable in self.variables)

    @property
    def names(self) -> list[str]:
        return [variable.name for variable in self.variables]

    @property
    def tensor_shapes(self) -> list[list[Formula]]:
        return [shape for n, shape in enumerate(self.shapes) if n not in self.integer_arguments]

    def has_empty_tensor(self, point: Point) -> bool:
        return any(evaluate_formula(size, point) == 0 for s in self.tensor_shapes for size in s)

    def format_point(self, point: Point) -> str:
        return ", ".join(f"{name} = {value}" for name, value in zip(self.names, point, strict=True))

    def find_uncovered(
        self, required: Sequence[Formula], regions: Sequence[Formula], bases: Sequence[Point]
    ) -> Point | None:
        """Returns a point near the example at which all `required` hold, and none of `regions`.

        It samples around `bases`, so it can miss a point. A call with such sizes is refused.
        """
        condition = join_conditions([*required, *(("sym_not", region) for region in regions)])
        points = numpy.concatenate([*self._sample_points(condition, bases)])
        is_open = evaluate_at_points(condition, points).astype(bool)
        for shape in self.tensor_shapes:
            limit = 4 * math.prod(evaluate_formula(size, self.example) for size in shape)
            factors = (("sym_max", size, 1) for size in shape)
            element_counts = evaluate_at_points(("mul", 1, *factors), points)
            is_open &= element_counts <= max(limit, _MAX_SEARCHED_ELEMENTS)
            for size in shape:
                is_open &= evaluate_at_points(size, points) >= 0
        if not len(points := points[is_open]):
            return None
        # A larger value is more typical of its region than 1, and 1 than 0.
        distance = abs(numpy.arcsinh(points) - numpy.arcsinh(self.example)).sum(1)
        best = numpy.lexsort((distance, (points == 1).sum(1), (points == 0).sum(1)))[0]
        return tuple(map(int, points[best]))

    def _sample_points(self, condition: Formula, bases: Sequence[Point]) -> Iterator[Any]:
        """Yields lines and planes through `bases`, and corners of the space, as rows."""
        used = sorted(get_variables(condition))
        constants = [leaf for leaf in walk_leaves(condition) if not isinstance(leaf, list)]
        boundary_values = [
            *constants,
            *itertools.chain(*bases),
            *(item.upper for item in self.variables),
        ]
        nearby = numpy.add.outer(numpy.floor(boundary_values), [-1, 0, 1]).ravel()
        plane = [*nearby, *range(-2, _PLANE_LENGTH)]
        line = [*nearby, *range(-_LINE_LENGTH, _LINE_LENGTH), *(2**n for n in range(47))]
        grids = [([index], line) for index in used]
        grids += [(list(pair), plane) for pair in itertools.combinations(used, 2)]
        for base in bases:
            yield numpy.array([base], float)
            for indices, values in grids:
                yield self._make_grid(base, indices, [values] * len(indices))
        corners = [(0, 1, 2, self.variables[n].example, self.variables[n].upper) for n in used]
        if used and 5 ** len(used) <= _MAX_CORNERS:
            yield self._make_grid(self.example, used, corners)

    def _make_grid(self, base: Point, indices: list[int], values: Sequence[Any]) -> Any:
        ranges = (self.variables[index][1:3] for index in indices)
        axes = [numpy.unique(numpy.clip(v, *r)) for v, r in zip(values, ranges, strict=True)]
        coordinates = numpy.stack([axis.ravel() for axis in numpy.meshgrid(*axes)], 1)
        points = numpy.tile(numpy.array(base, float), (len(coordinates), 1))
        points[:, indices] = coordinates
        return points


class Trace(Protocol):
    """The outcome of tracing at one point, which is the same wherever its guards hold."""

    guards: list[Formula]
    error: Exception | None


AnyTrace = TypeVar("AnyTrace", bound=Trace)


class CoverageError(Exception):
    """Covering the space would take more than `MAX_VARIANTS` variants."""

    def __init__(self, message: str, fixes_size: bool):
        super().__init__(message)
        self.fixes_size = fixes_size


def trace_size_space(
    space: SizeSpace,
    required: Sequence[Formula],
    start: Point,
    trace_at: Callable[[Point], AnyTrace],
) -> Iterator[AnyTrace]:
    """Traces at `start`, and then at other points that satisfy `required`, until none is left.

    Yields the traces that succeed.
    """
    points: list[Point] = []
    regions: list[Formula] = []
    successes: list[AnyTrace] = []
    point: Point | None = start
    while point is not None:
        _require_variant_budget(space, successes, len(points), point)
        trace = trace_at(point)
        region = join_conditions(trace.guards)
        if trace.error is None:
            successes.append(trace)
            yield trace
        elif evaluate_at_points(region, numpy.array([start], float))[0]:
            # No guard explains the error, so it is taken to come from what differs from `start`.
            pairs = enumerate(zip(point, start, strict=True))
            changes = (
                ("le" if new < old else "ge", [n], new) for n, (new, old) in pairs if new != old
            )
            region = join_conditions([region, *changes])
        points.append(point)
        regions += [region, join_conditions(("eq", [n], value) for n, value in enumerate(point))]
        point = space.find_uncovered(required, regions, points) if point else None


def _require_variant_budget(
    space: SizeSpace, traces: Sequence[Trace], attempt_count: int, point: Point
) -> None:
    for index, variable in enumerate(space.variables):
        guards = (guard for trace in traces for guard in trace.guards if isinstance(guard, tuple))
        values = {g[2] for g in guards if g[:2] == ("eq", [index]) and isinstance(g[2], int)}
        is_wide = variable.upper - variable.lower >= MAX_VARIANTS
        if is_wide and len(values - {0, 1}) >= _MAX_FIXED_VALUES:
            listed = ", ".join(map(str, sorted(values)))
            message = f"{variable.name} is dynamic, but tracing fixes it at each value ({listed})"
            raise CoverageError(message, fixes_size=True)
    if len(traces) >= MAX_VARIANTS or attempt_count >= 2 * MAX_VARIANTS:
        conditions = (format_formula(guard, space.names) for guard in traces[0].guards)
        raise CoverageError(
            f"{len(traces)} variants do not cover {space.format_point(point)}. The example needs "
            + " and ".join(conditions),
            fixes_size=False,
        )
