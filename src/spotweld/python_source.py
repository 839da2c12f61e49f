"""Writes Python functions as text, for paths on which every call would otherwise interpret data.

User-supplied values never appear in the text: they go into the list of constants.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Script(NamedTuple):
    """The source of one function, in which `c<n>` refers to `constants[n]`."""

    name: str
    source: str
    constants: list[Any]

    def define(self, names: Mapping[str, Any]) -> Callable[..., Any]:
        """Executes `source` with `names` as additional globals, and returns the function."""
        namespace = {**names, **{f"c{index}": value for index, value in enumerate(self.constants)}}
        exec(compile(self.source, f"<spotweld {self.name}>", "exec"), namespace)
        # Taking the function out of its own globals lets it be freed without a garbage collection.
        function: Callable[..., Any] = namespace.pop(self.name)
        return function


class FunctionWriter:
    """A straight-line function being written."""

    def __init__(self, name: str, parameters: str):
        self._name, self._lines = name, [f"def {name}({parameters}):"]
        self._constants: list[Any] = []

    def add(self, *lines: str) -> None:
        self._lines += lines

    def add_constant(self, value: Any) -> str:
        """Adds `value` to the constants, and returns its variable name."""
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"

    def format_expression(self, value: Any, format_leaf: Callable[[Any], str]) -> str:
        """Returns source that rebuilds lists, tuples and dicts; `format_leaf` formats leaves."""
        if type(value) is dict:
            pairs = (
                f"{self.add_constant(k)}: {self.format_expression(v, format_leaf)}"
                for k, v in value.items()
            )
            return f"{{{', '.join(pairs)}}}"
        if type(value) in (list, tuple):
            items = ", ".join(self.format_expression(item, format_leaf) for item in value)
            return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"
        return format_leaf(value)

    def build_script(self) -> Script:
        return Script(self._name, "\n    ".join(self._lines), self._constants)
