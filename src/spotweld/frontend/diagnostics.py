"""Finds the user's source location of a node, and emits fallback warnings."""

from __future__ import annotations

import functools
import os
import re
import warnings

import torch
from torch import fx

from spotweld import hooks
from spotweld.errors import FallbackWarning
from spotweld.frontend.capture.argument_checks import InvalidArgumentError
from spotweld.frontend.importer import library
from spotweld.graph.nodes import Origin

# LLVM may list thousands of instructions.
_MAX_CAUSE_LENGTH = 1000
_FRAME = re.compile(r'File "([^"]*)", line (\d+)')


def get_node_origin(node: fx.Node) -> Origin:
    name = library.get_target_name(node.target) if node.op.startswith("call") else ""
    return Origin(name, *_find_user_line(node.meta.get("stack_trace") or ""), node.name)


@functools.lru_cache(maxsize=1024)
def _find_user_line(stack: str) -> tuple[str, int]:
    frames = _FRAME.findall(stack)
    torch_directory = os.path.dirname(torch.__file__) + os.sep
    user_frames = [frame for frame in frames if not frame[0].startswith(torch_directory)]
    file, line = (user_frames or frames or [("", 0)])[-1]
    return file, int(line)


def warn_of_fallback(
    subject: str, origin: Origin, module: fx.GraphModule, error: Exception
) -> None:
    location = f"{origin.op or 'the graph'} at {origin.file or '<unknown>'}:{origin.line}"
    cause = f"{type(error).__name__}: {str(error)[:_MAX_CAUSE_LENGTH]}\n{hooks.offer_repro(module)}"
    message = f"Spotweld failed on {location}, so {subject} runs on PyTorch's own ops. {cause}"
    warnings.warn(message, FallbackWarning, stacklevel=2)


def warn_of_graph_fallback(module: fx.GraphModule, error: Exception) -> None:
    if isinstance(error, InvalidArgumentError):
        return  # PyTorch's own op will raise its error.
    origins = map(get_node_origin, module.graph.nodes)
    first = next((origin for origin in origins if origin.op), Origin())
    warn_of_fallback("the graph that starts there", first, module, error)
