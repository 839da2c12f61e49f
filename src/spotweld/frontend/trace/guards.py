"""Finds the Python state that each traced call has to check, beyond its tensors."""

from __future__ import annotations

import enum
import itertools
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from spotweld.errors import TraceError
from spotweld.frontend.trace.objects import (
    COLLECTIONS,
    WRAPPERS,
    describe,
    find_changed_names,
    get_bindings,
    get_slots,
    walk_references,
)
from spotweld.frontend.trace.rehearsal import serialize_inner_state
from spotweld.frontend.trace.replica import BUFFERS


class Link(NamedTuple):
    """An attribute or entry through which a function reaches a tensor that it closes over."""

    container: Any
    key: Any
    value: Any
    owners: list[Any]  # The container's parent and grandparent, for error messages.


def find_links(tensors: Sequence[Any], containers: dict[int, Any]) -> Iterator[Link]:
    """Yield the links on the shortest path to each of `tensors`.

    `containers` comes from `walk_references`. Variables are omitted, since a loop that traces a
    closure for each tensor rebinds its loop variable.
    """
    pending, done = list(tensors), set()
    keys: dict[int, dict[int, Any]] = {}
    for value in pending:
        container = containers.get(id(value))
        if container is None or id(value) in done:
            continue
        done.add(id(value))
        pending.append(container)
        if id(container) not in keys:
            keys[id(container)] = {
                id(member): key for key, member in get_bindings(container).items()
            }
        has_no_key = isinstance(container, types.FunctionType | types.CellType | set)
        is_code = isinstance(value, (types.FunctionType, *WRAPPERS))
        if id(value) in keys[id(container)] and not (has_no_key or is_code):
            owner = containers[id(container)]
            yield Link(
                container, keys[id(container)][id(value)], value, [owner, containers.get(id(owner))]
            )


def create_field_check(argument: Any, label: str) -> Callable[[], None] | None:
    """Return a function that raises if the contents of `argument` change. None if they cannot."""
    values = list(walk_references([argument], {}, follow_code=False))
    dictionaries = [value for value in values if isinstance(value, dict)]
    containers = [*dictionaries, *(value for value in values if isinstance(value, COLLECTIONS))]
    slotted = [value for value in values if get_slots(value)]
    arrays = [value for value in values if isinstance(value, BUFFERS)]
    if isinstance(argument, enum.Enum) or not (containers or slotted or arrays):
        return None
    # These views are live, so each call reads the containers without running any Python.
    views = [*containers, *map(dict.values, dictionaries)]

    def read_contents() -> list[Any]:
        slots = [value for owner in slotted for value in get_slots(owner).values()]
        return [*itertools.chain.from_iterable(views), *slots]

    traced, buffers = read_contents(), list(map(serialize_inner_state, arrays))
    bindings = [(value, get_bindings(value)) for value in containers + slotted]

    def check() -> None:
        current = read_contents()
        if len(current) != len(traced) or not all(map(operator.is_, current, traced)):
            for container, before in bindings:
                for name in find_changed_names(container, before):
                    _raise_changed(describe(container, name, values), label)
        if arrays and list(map(serialize_inner_state, arrays)) != buffers:
            _raise_changed("an array", label)

    return check


def _raise_changed(subject: str, label: str) -> None:
    raise TraceError(
        f"{subject}, in {label}, has changed since tracing. Pass what changes in a list, tuple or "
        "dict, or trace again."
    )
