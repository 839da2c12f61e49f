"""Replays a program as a CUDA graph, which replaces all its launches with one.

A graph has fixed addresses. Inputs whose addresses do not change, such as parameters, are used in
place, and the others are copied in. Results are copied out, so later calls do not overwrite them.
"""

from __future__ import annotations

import functools
import logging
import re
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spotweld.binaries import CompiledFunction
from spotweld.graph.analysis import find_memory_owners, find_overwritten_nodes
from spotweld.graph.dtypes import bool_, opaque, uint8
from spotweld.graph.nodes import Bind, Call, CallKind, Graph, InMemory, Node
from spotweld.torch_internals.cuda_graphs import (
    release_pool_of_failed_capture,
    use_private_blas_workspace,
)
from spotweld.torch_internals.devices import reinterpret
from spotweld.torch_internals.dispatch import get_schema

# Each recording keeps the memory of all its intermediates.
_MAX_RECORDINGS = 16
_MAX_SIGNATURES = 64
# The fallback ops that may be captured, besides matmuls, convolutions, attention and views. Any
# other might synchronize with the device, and PyTorch does not fully recover from that in a
# capture.
_CAPTURABLE = re.compile(
    r"""(rand|randn|randint|empty)(_like|_strided)? | uniform | bernoulli | normal_functional
    | native_dropout | clone | (to_)?copy | cat | sort | topk | cumsum | gather
    | scatter(_add|_reduce)? | index(_put|_add|_copy|_select)? | embedding(_dense)?
    | (cudnn|native)_batch_norm | (adaptive_)?(max|avg)_pool.d(_with_indices)?
    | upsample_\w+ | grid_sampler_.d""",
    re.VERBOSE,
)
_LIBRARY_KINDS = (CallKind.PRODUCT, CallKind.CONVOLUTION, CallKind.ATTENTION)
# One side stream serves all captures, and PyTorch allows one capture at a time in a process.
_capture_lock = threading.Lock()

_logger = logging.getLogger("spotweld")


class ReplayRules(NamedTuple):
    """The properties of a graph that replay needs, as serializable data."""

    obstacle: str  # Why it cannot be replayed. Empty if it can.
    device: str
    written: tuple[int, ...]  # The inputs that it modifies.


def compute_replay_rules(graph: Graph) -> ReplayRules:
    tensors = [node for node in graph.nodes if isinstance(node.op, InMemory)]
    devices = sorted({node.device for node in tensors if node.dtype is not opaque})
    obstacle = next(filter(None, map(_get_reject_reason, graph.nodes)), "")
    if not obstacle and (len(devices) != 1 or not devices[0].startswith("cuda")):
        obstacle = f"it has tensors on {' and '.join(devices) or 'no device'}"
    changed = find_overwritten_nodes(graph).union(
        *(node.operands for node in graph.nodes if _is_mutating(node))
    )
    owners = find_memory_owners(graph)
    sources = {owner for node in changed for owner in owners.get(node, ())}
    written = [index for index, node in enumerate(graph.inputs) if node in sources]
    return ReplayRules(obstacle, devices[0] if devices else "", tuple(written))


def _is_mutating(node: Node) -> bool:
    return isinstance(node.op, Call) and bool(re.match(r"aten\.\w+_\.", node.origin.op))


def _get_reject_reason(node: Node) -> str:
    name = node.origin.op
    if isinstance(node.op, Bind):
        source = node.operands[0].op
        if isinstance(source, Call) and (source.is_library_call or node.op.attribute):
            return f"the host needs a size or a number that {name} finds"
    if isinstance(node.op, Call) and node.op.is_library_call:
        if not name.startswith("aten."):
            return f"{name} may do work on the host"
        if "efficient_attention" in name and _has_dropout(node.op):
            # Under capture it keeps its seed on the GPU, and otherwise on the host. A backward pass
            # that ran the other way from its forward pass would read the wrong memory.
            return f"{name} has dropout"
        if not _is_capturable(node, node.op):
            return f"{name} may wait for the device"
    return ""


def _has_dropout(call: Call) -> bool:
    names = [argument.name for argument in get_schema(call.target).arguments]
    return bool((dict(zip(names, call.args, strict=False)) | call.kwargs).get("dropout_p"))


def _is_capturable(node: Node, call: Call) -> bool:
    name = node.origin.op.split(".")[1].strip("_").removesuffix("_backward")
    if "index" in name and any(operand.dtype in (bool_, uint8) for operand in node.operands[1:]):
        return False  # The host has to count what a mask selects.
    is_view = call.aliases and not _is_mutating(node)
    is_pointwise = torch.Tag.pointwise in getattr(call.target, "tags", ())
    return (
        call.kind in _LIBRARY_KINDS or is_view or is_pointwise or bool(_CAPTURABLE.fullmatch(name))
    )


def wrap_with_replay(run: CompiledFunction, rules: ReplayRules) -> CompiledFunction:
    """Wraps a Program's `run` in CUDA graph replay. It is called directly if replay is unsafe."""
    if rules.obstacle:
        _log_reject_reason(rules.obstacle)
        return run
    return _Replayer(run, rules)


def _log_reject_reason(obstacle: str) -> None:
    _logger.warning("not replaying a program as a CUDA graph: %s", obstacle)


def get_replay_stream(device: str) -> Hashable | None:
    """Returns the current stream of `device`, or None while the caller is capturing a graph.

    The launches then become part of the caller's graph.
    """
    return None if torch.cuda.is_current_stream_capturing() else torch.cuda.current_stream(device)


def capture(
    run: CompiledFunction, arguments: list[Any], device: str
) -> tuple[list[Any], Callable[[], None]]:
    """Captures `run` without executing it. Returns the results, and a function that fills them."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    with (
        _capture_lock,
        torch.cuda.device(device),
        use_private_blas_workspace(),
        # This puts the caller's stream back even if ending the capture raises.
        torch.cuda.stream(torch.cuda.current_stream()),
    ):
        capturing = torch.cuda.graph(graph, pool, _get_side_stream(device), "thread_local")
        capturing.__enter__()
        try:
            return run(arguments), graph.replay
        finally:
            _end_capture(capturing, device, pool)


def _end_capture(capturing: torch.cuda.graph, device: str, pool: Any) -> None:
    try:
        capturing.__exit__(None, None, None)
    except RuntimeError:
        release_pool_of_failed_capture(torch.device(device), pool)
        raise


@functools.cache
def _get_side_stream(device: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _get_storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _get_flat_span(tensor: Tensor) -> Tensor:
    """Returns a 1-D view of the memory from the first element of `tensor` to its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    flat: Tensor = reinterpret(tensor, (last + 1 if tensor.numel() else 0,), (1,), 0)
    return flat


class _Replayer:
    def __init__(self, run: CompiledFunction, rules: ReplayRules):
        self._run, self._rules, self._lock = run, rules, threading.Lock()
        # For each signature: the addresses of the inputs that have never moved.
        self._addresses: dict[Hashable, dict[int, int]] = {}
        self._recordings: dict[Hashable, _Recording] = {}
        # Libraries set up each thread on its first call, which cannot be done during a capture.
        self._thread = threading.local()
        self._remaining_recordings = _MAX_RECORDINGS
        self._log_reason_once = functools.cache(_log_reject_reason)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        stream = get_replay_stream(self._rules.device)
        if stream is not None:
            with self._lock:
                if recording := self._get_recording(arguments, stream):
                    return recording.replay(arguments)
        self._thread.is_warm = True
        return self._run(arguments)

    def _get_recording(self, arguments: list[Any], stream: Hashable) -> _Recording | None:
        tensors = {
            index: argument
            for index, argument in enumerate(arguments)
            if isinstance(argument, Tensor)
        }
        scalars = [argument for argument in arguments if not isinstance(argument, Tensor)]
        is_strided = all(tensor.layout is torch.strided for tensor in tensors.values())
        if not (is_strided and all(isinstance(scalar, int | float | None) for scalar in scalars)):
            return self._refuse("an argument is neither a dense tensor nor a number")
        addresses = {index: tensor.data_ptr() for index, tensor in tensors.items()}
        layouts = [(tensor.shape, tensor.stride()) for tensor in tensors.values()]
        written = [addresses[index] for index in self._rules.written]
        signature = (stream, torch.is_inference_mode_enabled(), *layouts, *written, repr(scalars))
        fixed = self._addresses.get(signature)
        if fixed is None:
            if any(str(tensor.device) != self._rules.device for tensor in tensors.values()):
                return self._refuse(f"an argument is not on {self._rules.device}")
            if len(self._addresses) == _MAX_SIGNATURES:
                return self._refuse("its sizes, or the inputs that it modifies, keep changing")
            self._addresses[signature] = addresses
            return None
        if not fixed.items() <= addresses.items():
            fixed = self._addresses[signature] = dict(fixed.items() & addresses.items())
            self._recordings.pop(signature, None)
        copied_indices = sorted(addresses.keys() - fixed.keys())
        modified = (
            {_get_storage_address(tensors[index]) for index in self._rules.written}
            if copied_indices
            else ()
        )
        if modified and any(
            _get_storage_address(tensors[index]) in modified for index in copied_indices
        ):
            return self._refuse("an input shares memory with one that it modifies")
        return self._recordings.get(signature) or self._record(signature, arguments, copied_indices)

    def _record(
        self, signature: Hashable, arguments: list[Any], copied_indices: list[int]
    ) -> _Recording | None:
        if not hasattr(self._thread, "is_warm"):
            return None
        if self._remaining_recordings <= 0:
            return (
                self._refuse("it has been recorded too often")
                if not self._remaining_recordings
                else None
            )
        self._remaining_recordings -= 1
        try:
            recording = _Recording(self._run, arguments, copied_indices, self._rules.device)
        except RuntimeError as error:
            self._remaining_recordings = -1
            return self._refuse(f"recording it failed: {error}")
        return self._recordings.setdefault(signature, recording)

    def _refuse(self, obstacle: str) -> _Recording | None:
        self._log_reason_once(obstacle)
        return None


class _Alias(NamedTuple):
    """A result, as a view of an argument or of the copy of some recorded memory."""

    base: int  # An index into the arguments followed by the copies.
    layout: tuple[Sequence[int], Sequence[int], int] | None  # None for the argument itself.


class _Recording:
    def __init__(
        self, run: CompiledFunction, arguments: list[Any], copied_indices: list[int], device: str
    ):
        self._slots = {index: _get_flat_span(arguments[index]).clone() for index in copied_indices}
        inputs = list(arguments)
        for index, slot in self._slots.items():
            inputs[index] = reinterpret(slot, inputs[index].shape, inputs[index].stride(), 0)
        results, self._launch = capture(run, list(inputs), device)
        self._output_buffers: list[Tensor] = []
        bases = {
            _get_storage_address(value): index
            for index, value in enumerate(inputs)
            if isinstance(value, Tensor)
        }
        self._results = [
            self._create_alias(result, inputs, bases) if isinstance(result, Tensor) else result
            for result in results
        ]

    def _create_alias(self, result: Tensor, inputs: list[Any], bases: dict[int, int]) -> _Alias:
        input_index = next((index for index, value in enumerate(inputs) if value is result), None)
        if input_index is not None:
            return _Alias(input_index, None)
        count, start = len(inputs), int(result.storage_offset())
        if _get_storage_address(result) not in bases or not result.numel():
            bases[_get_storage_address(result)] = count + len(self._output_buffers)
            length = result.untyped_storage().nbytes() // result.element_size()
            self._output_buffers.append(reinterpret(result, (length,), (1,), -start))
        base_index = bases[_get_storage_address(result)]
        base = (
            inputs[base_index] if base_index < count else self._output_buffers[base_index - count]
        )
        if base.dtype is not result.dtype:
            raise RuntimeError(f"a {result.dtype} result shares memory with a {base.dtype} tensor")
        return _Alias(
            base_index, (result.shape, result.stride(), start - int(base.storage_offset()))
        )

    def replay(self, arguments: list[Any]) -> list[Any]:
        for index, slot in self._slots.items():
            slot.copy_(_get_flat_span(arguments[index]))
        self._launch()
        inputs, copies = list(arguments), [buffer.clone() for buffer in self._output_buffers]
        arguments.clear()
        return [
            _resolve_alias(result, inputs, copies) if isinstance(result, _Alias) else result
            for result in self._results
        ]


def _resolve_alias(alias: _Alias, arguments: list[Any], copies: list[Tensor]) -> Any:
    if alias.layout is None:
        return arguments[alias.base]
    if alias.base >= len(arguments):
        return reinterpret(copies[alias.base - len(arguments)], *alias.layout)
    # `as_strided` tells autograd that the result is a view of the argument.
    base, (shape, strides, offset) = arguments[alias.base], alias.layout
    return base.as_strided(shape, strides, base.storage_offset() + offset)
