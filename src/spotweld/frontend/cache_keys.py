"""Decides which graphs the disk cache may store, and computes their keys."""

from __future__ import annotations

import functools
import hashlib
import inspect
import operator
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import llvmlite
import torch
from torch import Tensor, fx

from spotweld.codegen.machine import get_host_machine
from spotweld.frontend.capture.recorder import is_ordinary
from spotweld.frontend.importer.library import is_literal
from spotweld.frontend.lowerings.registry import RULES
from spotweld.runtime.program import Program
from spotweld.torch_internals.dispatch import OPERATORS, get_operator_name
from spotweld.torch_internals.settings import get_global_settings
from spotweld.torch_internals.tensors import (
    get_example_value,
    get_storage_id,
    get_value_range,
    is_fake,
)

# A custom op's fake implementation or gradient can change with no sign of it in the graph.
_STABLE_NAMESPACES = ("aten", "prims", "spotweld")
_STABLE_HIGHER_ORDER = (
    "cond",
    "while_loop",
    "tag_activation_checkpoint",
    "autograd_function_apply",
)
_STABLE_PACKAGES = ("torch", "_operator", "math", "builtins", "einops")
_STATEFUL_MODULES = ("torch._dynamo", "torch.distributed")
_LITERALS = (type(None), type(...), int, float, complex, str)
_TORCH_LITERALS = (torch.dtype, torch.device, torch.layout, torch.memory_format)


class _UnkeyableError(Exception):
    """The compiled code depends on state that a cache key cannot describe."""


def _compute_source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


# Computed at import, since the files may be replaced while this process runs the old code.
_SOURCE = _compute_source_digest()


def compute_cache_key(module: fx.GraphModule, examples: Sequence[Any], options: Any) -> str | None:
    """Return the cache key of `module`, or None if it must not be cached."""
    try:
        text = repr([*_describe_graph(module), *_describe_inputs(examples), options])
        state = _describe_state()
    except _UnkeyableError:
        return None
    return _compute_digest(_describe_gpus(text), state, text)


def compute_environment_key() -> str:
    """Return a digest of the programs' dependencies, except their graph and Dynamo's guards."""
    gpus = range(torch.cuda.device_count())
    return _compute_digest([torch.cuda.get_device_capability(index) for index in gpus])


def _compute_digest(*descriptions: Any) -> str:
    machine = get_host_machine()
    context = (
        (_SOURCE, sys.version, llvmlite.__version__, torch.__version__, torch.version.git_version),
        (machine.triple, machine.cpu, sorted(machine.features), machine.caches),
    )
    return hashlib.sha256(f"{context}{descriptions}".encode()).hexdigest()


def _describe_state() -> dict[str, Any]:
    settings = get_global_settings()
    aten_lowerings = (rule.function for name, rule in RULES.items() if "::" not in name)
    if any(map(callable, settings.values())) or not all(map(_is_built_in, aten_lowerings)):
        raise _UnkeyableError
    return settings


@functools.cache
def _is_built_in(lowering: Any) -> bool:
    """Return whether neither `lowering` nor a function in its closure is user-defined.

    A user's lowering of an ATen op can change with no effect on the key.
    """
    if not inspect.isfunction(lowering):
        return True
    enclosed = [cell.cell_contents for cell in lowering.__closure__ or ()]
    is_built_in = lowering.__module__.partition(".")[0] in ("spotweld", *_STABLE_PACKAGES)
    return is_built_in and all(
        _is_built_in(value) for value in enclosed if inspect.isfunction(value)
    )


def _describe_gpus(text: str) -> Any:
    if "cuda" not in text or not torch.cuda.is_available():
        return None
    indices = {int(index) for index in re.findall(r"(?:'cuda', index=|cuda:)(\d+)", text)}
    # An op that names no index, such as `x.cuda()`, uses the current device.
    if re.search(r"'cuda'(?!, index)", text):
        indices.add(torch.cuda.current_device())
    return [(index, _describe_gpu(index)) for index in sorted(indices)]


def _describe_gpu(index: int) -> tuple[int, ...]:
    """Return the properties of GPU `index` that schedules use, without creating a CUDA context."""
    gpu = torch.cuda.get_device_properties(index)
    return gpu.major, gpu.minor, gpu.multi_processor_count, gpu.max_threads_per_multi_processor


def _describe_inputs(examples: Sequence[Any]) -> Iterator[Any]:
    """Describe `examples`, including the hints of symbolic sizes, which guide the schedules."""
    owners: dict[int, int] = {}
    for index, example in enumerate(examples):
        if isinstance(example, torch.SymInt):
            yield str(example), get_example_value(example), get_value_range(example)
        elif is_ordinary(example):
            yield [
                get_example_value(n) for n in example.shape + example.stride() if type(n) is not int
            ]
            yield (
                example.dtype,
                example.device,
                example.shape,
                example.stride(),
                example.storage_offset(),
            )
            yield example.requires_grad, example.is_leaf, example.is_inference()
            yield isinstance(example, torch.nn.Parameter)
            yield owners.setdefault(get_storage_id(example), index)
        else:
            raise _UnkeyableError


def _describe_graph(module: fx.GraphModule) -> Iterator[Any]:
    # Selective checkpointing stores the user's policy in `module.meta`.
    if any(map(callable, module.meta.values())):
        raise _UnkeyableError
    node_indices = {node: index for index, node in enumerate(module.graph.nodes)}

    def describe(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return f"%{node_indices[argument]}"
        if isinstance(argument, _LITERALS + _TORCH_LITERALS):
            return repr(argument)
        raise _UnkeyableError

    for node in node_indices:
        # Annotations, such as a memory budget, affect the partitioner.
        yield node.op, _describe_target(module, node), node.meta.get("custom")
        yield fx.node.map_aggregate((node.args, node.kwargs), describe)


def _describe_target(module: fx.GraphModule, node: fx.Node) -> Any:
    if node.op == "placeholder":
        # This shows which sizes are symbolic, and which are equal.
        example = node.meta.get("example_value")
        return (example.shape, example.stride()) if isinstance(example, Tensor) else None
    if node.op == "call_function":
        return _get_function_name(node.target)
    if node.op == "output" or (node.op == "call_method" and _is_builtin_method(str(node.target))):
        return node.target
    attribute = operator.attrgetter(str(node.target))(module) if node.op == "get_attr" else None
    if isinstance(attribute, fx.GraphModule):
        return list(_describe_graph(attribute))
    if isinstance(attribute, Tensor) and is_literal(node):
        return attribute.dtype, attribute.device, attribute.shape, attribute.tolist()
    raise _UnkeyableError


def _is_builtin_method(name: str) -> bool:
    method = getattr(Tensor, name, None)
    return (getattr(method, "__module__", None) or "torch").startswith("torch")


def _get_function_name(function: Any) -> str:
    if isinstance(function, OPERATORS):
        name = get_operator_name(function)
        namespace, _, op_name = name.partition(".")
        if namespace in _STABLE_NAMESPACES or op_name in _STABLE_HIGHER_ORDER:
            return name
        raise _UnkeyableError
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    package = module.partition(".")[0]
    is_stable = package in _STABLE_PACKAGES and not module.startswith(_STATEFUL_MODULES)
    if is_stable and getattr(sys.modules.get(module), name, None) is function:
        return f"{module}.{name} {getattr(sys.modules[package], '__version__', '')}"
    raise _UnkeyableError


def reduce_for_cache(value: Any) -> Any:
    """Return the pickle reduction of a `value` that pickle cannot serialize by default."""
    if isinstance(value, Program):
        return Program, (value.module,)
    if isinstance(value, OPERATORS):
        return _get_operator, (get_operator_name(value),)
    if isinstance(value, fx.GraphModule) or is_fake(value):
        raise TypeError(f"a {type(value).__name__} does not survive pickling")
    return NotImplemented


def _get_operator(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)
