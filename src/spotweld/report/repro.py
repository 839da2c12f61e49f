"""Writes a graph as a standalone script, with synthetic data in place of the user's."""

from __future__ import annotations

import hashlib
import inspect
import operator
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from spotweld.torch_internals.tensors import get_example_value

_DIRECTORY_VARIABLE = "SPOTWELD_REPRO_DIR"
_UNKNOWN_SIZE = 4

_SCRIPT = '''"""Compiles one graph with Spotweld, and checks it against PyTorch on made-up data.

Written with torch {version}.
"""

import types
import warnings
from math import inf, nan

import torch
from torch import device

import spotweld
{imports}

def make(shape, strides, dtype, device):
    span = 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides))
    if dtype.is_floating_point or dtype.is_complex:
        data = torch.randn(span)
    else:
        # One serves both as an index and as a divisor.
        data = torch.rand(span) < 0.5 if dtype is torch.bool else torch.ones(span)
    return data.to(device, dtype).as_strided(shape, strides)


torch.manual_seed(0)


{definitions}

arguments = [
{arguments}]
warnings.simplefilter("error", spotweld.FallbackWarning)
torch.compile(graph0, backend="spotweld", dynamic={dynamic}, options={{"verify": True}})(*arguments)
print("Spotweld compiled the graph, and agrees with PyTorch on this data.")
'''


def write_repro_if_enabled(module: fx.GraphModule, arguments: Sequence[Any] | None = None) -> str:
    """Writes a script if SPOTWELD_REPRO_DIR is set. Returns a sentence for an error message."""
    output_directory = os.environ.get(_DIRECTORY_VARIABLE)
    if not output_directory:
        return f"Set {_DIRECTORY_VARIABLE} to a directory to get a script that reproduces this."
    try:
        script = format_repro(module, arguments).encode()
        path = Path(output_directory, f"repro_{hashlib.sha256(script).hexdigest()[:12]}.py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(script)
    except Exception as error:  # This must not hide the error that it is about.
        return f"No script that reproduces this could be written: {error}"
    return f"{path} has the graph, with none of your data."


def format_repro(module: fx.GraphModule, arguments: Sequence[Any] | None = None) -> str:
    """Returns a script for `module`, with the shapes of `arguments` or else the traced shapes."""
    placeholders = module.graph.find_nodes(op="placeholder")
    examples = [node.meta.get("val", node.meta.get("example_value")) for node in placeholders]
    sizes = [
        size
        for example in examples
        for size in (example.shape if isinstance(example, torch.Tensor) else [example])
    ]
    writer = _Writer()
    writer.define(module)
    return _SCRIPT.format(
        version=torch.__version__,
        imports="".join(f"{line}\n" for line in sorted(writer.imports)),
        definitions="\n\n".join(writer.definitions),
        arguments="".join(
            f"    {_format_synthetic_value(value)},\n" for value in arguments or examples
        ),
        dynamic=any(isinstance(size, torch.SymInt) for size in sizes),
    )


class _Writer:
    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.definitions: list[str] = []
        self._count = 0

    def define(self, module: fx.GraphModule) -> str:
        """Adds a function for `module`, after those of its subgraphs. Returns its name."""
        index, self._count = self._count, self._count + 1
        targets = dict.fromkeys(str(node.target) for node in module.graph.find_nodes(op="get_attr"))
        values = {target: operator.attrgetter(target)(module) for target in targets}
        attributes = "".join(
            f"    {name!r}: "
            f"{self.define(v) if isinstance(v, fx.GraphModule) else _format_synthetic_value(v)},\n"
            for name, v in values.items()
        )
        code = module.graph.python_code(f"constants{index}")
        for name, value in code.globals.items():
            if name not in ("torch", "device", "inf", "nan") and re.search(
                rf"\b{name}\b", code.src
            ):
                self.imports.add(_format_import(name, value))
        source = re.sub(r"def forward\(self,? ?", f"def graph{index}(", code.src.strip(), count=1)
        if attributes:
            source = f"constants{index} = types.SimpleNamespace(**{{\n{attributes}}})\n\n\n{source}"
        self.definitions.append(f"{source}\n")
        return f"graph{index}"


def _format_import(name: str, value: Any) -> str:
    if inspect.ismodule(value):
        return f"import {value.__name__} as {name}"
    return f"from {value.__module__} import {value.__name__} as {name}"


def _format_synthetic_value(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        shape, strides = (
            list(map(_get_example_size, sizes)) for sizes in (value.shape, value.stride())
        )
        tensor = f"make({shape}, {strides}, {value.dtype}, {str(value.device)!r})"
        return tensor + ".requires_grad_()" * value.requires_grad
    if isinstance(value, int | torch.SymInt):
        return str(_get_example_size(value))
    if isinstance(value, float | torch.SymFloat):
        return "0.5"
    raise TypeError(f"cannot generate synthetic data for a {type(value).__name__}")


def _get_example_size(size: int | torch.SymInt) -> int:
    example = size if isinstance(size, int) else get_example_value(size)
    return _UNKNOWN_SIZE if example is None else example
