"""Dynamo: its frames, its guards and its state from earlier compiles."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from spotweld.torch_internals.dispatch import Kernel
from spotweld.torch_internals.patches import disable_recompile_limit
from spotweld.torch_internals.tensors import detect_fake_mode


def disable_tracing(function: Kernel) -> Kernel:
    """Hides a function, and all that it calls, from Dynamo."""
    hidden: Kernel = torch._dynamo.disable(function)
    return hidden


def hide_from_dynamo(function: Any) -> None:
    """Like `disable_tracing`, but modifies `function` in place and adds no overhead to a call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)
    function._torchdynamo_disable = True


def compile_lock() -> contextlib.AbstractContextManager[Any]:
    """Returns the lock that Dynamo holds around its backends, which patch global state."""
    from torch._dynamo.convert_frame import compile_lock

    return compile_lock


def get_dynamo_control_exceptions() -> tuple[type[Exception], ...]:
    """Returns the exceptions on which Dynamo retraces or breaks the graph."""
    from torch._dynamo import exc

    return (exc.TorchDynamoException, *exc.exceptions_allowed_to_be_fallback)


def compile_in_isolation(function: Kernel, backend: Kernel) -> Kernel:
    """Compiles `function` with `backend`, without counting against its recompile limit."""
    function = getattr(function, "_orig_mod", function)
    compiler: Callable[..., Kernel] = torch.compile
    if "isolate_recompiles" in inspect.signature(compiler).parameters:
        return compiler(function, backend=backend, isolate_recompiles=True)

    def call_function(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # Before that option, graphs count against the code object that Dynamo starts from.
    call_function.__code__ = call_function.__code__.replace()
    return compiler(call_function, backend=backend)


@contextlib.contextmanager
def isolate_dynamo_state() -> Iterator[list[tuple[str, str, int]]]:
    """Sizes seen meanwhile make no later compile dynamic, and no recompile limit applies.

    On exit, the list holds the reason, file and line of each graph break.
    """
    from torch._dynamo import pgo, utils

    breaks: list[tuple[str, str, int]] = []
    history, known = pgo.get_code_state(), len(utils.graph_break_reasons)
    sizes = dict(history)
    history.clear()
    try:
        with disable_recompile_limit():
            yield breaks
    finally:
        history.clear()
        history.update(sizes)
        for graph_break in utils.graph_break_reasons[known:]:
            breaks += [
                (graph_break.reason, frame.filename, frame.lineno or 0)
                for frame in graph_break.user_stack[-1:]
            ]


def create_lazy_module(attributes: dict[str, Any], graph: torch.fx.Graph) -> GraphModule:
    """Returns a module for `graph` whose Python code is generated only if it is called."""
    from torch.fx._lazy_graph_module import _LazyGraphModule

    return _LazyGraphModule(attributes, graph)


class Guards:
    """Carries what a compilation assumes about its symbolic sizes over to another process."""

    def __init__(self, examples: Sequence[Any]):
        self._sizes = [example for example in examples if isinstance(example, torch.SymInt)]
        self._symbols = {symbol for size in self._sizes for symbol in size.node.expr.free_symbols}
        self._shapes = detect_fake_mode(examples).shape_env
        self._known = len(self._shapes.guards) if self._shapes else 0

    def export(self) -> str | None:
        """Returns the guards as code, or None if a new one involves more than the input sizes."""
        new = self._shapes.guards[self._known :] if self._shapes else []
        if not all(guard.expr.free_symbols <= self._symbols for guard in new):
            return None
        if not self._sizes:
            return "True"
        guards = [
            guard for guard in self._shapes.guards if guard.expr.free_symbols <= self._symbols
        ]
        return self._shapes.produce_guards_expression(self._sizes, guards=guards) or "True"

    def install(self, code: str) -> bool:
        """Returns whether the guards in `code` hold. Evaluating them installs them in Dynamo."""
        return code == "True" or bool(self._shapes.evaluate_guards_expression(code, self._sizes))
