"""Runs a user's function on fake tensors, and rejects what a replay of its ops would get wrong."""

from __future__ import annotations

import gc
import os
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, fx

from spotweld import frontend
from spotweld.errors import TraceError
from spotweld.frontend.autograd.formulas import use_eager_formulas
from spotweld.frontend.capture.decompositions import use_eager_semantics
from spotweld.frontend.capture.recorder import (
    Recorder,
    create_fake_like,
    describe_layouts,
    is_ordinary,
)
from spotweld.frontend.trace.generators import GeneratorMonitor
from spotweld.frontend.trace.objects import find_changed_names, walk_references
from spotweld.frontend.trace.rehearsal import format_side_effect
from spotweld.frontend.trace.replica import MEMO
from spotweld.torch_internals.dispatch import (
    HigherOrderOperator,
    disable_torch_function,
    get_mode_state,
    use_python_dispatcher,
)
from spotweld.torch_internals.tensors import (
    detect_fake_mode,
    get_data_dependent_errors,
    get_fake_mode,
    get_storage_id,
    get_version_count,
    is_fake,
    is_transformed,
    pytree,
    use_real_tensors,
)

_INTERNAL = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, frontend.__file__))
_READS = """item tolist numpy data_ptr untyped_storage storage __array__ __dlpack__ __int__
    __float__ __complex__ __index__ __contains__ __repr__ __format__ equal allclose"""
_BRANCHES = ("__bool__", "is_nonzero")


@dataclass
class ImplicitInput:
    """An input of the graph that is not among the arguments, and how each call obtains it."""

    tensor: Tensor | None  # As it was when traced. None only for a gradient.
    gradient_of: int | None = None  # The input whose `grad` it is, or None if it is closed over.


class Capture(NamedTuple):
    module: fx.GraphModule  # ATen ops in eager's order, mutating as eager does.
    inputs: list[Tensor]  # Fake: the arguments' tensors, then the implicit inputs that exist.
    implicit_inputs: list[ImplicitInput]
    offsets: set[int]  # The inputs whose storage offset was read.
    constants: list[Tensor]
    generators: list[torch.Generator]  # The generators passed to ops.
    result: Any  # With a fake tensor for each output of the module.
    has_gradient: bool


def is_container(value: Any) -> bool:
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_fields")
    return is_named_tuple or type(value) in (list, tuple, dict, OrderedDict)


def get_user_attributes(tensor: Tensor) -> dict[str, Any]:
    """Return the user's attributes of `tensor`. PyTorch's begin with an underscore."""
    return {name: value for name, value in vars(tensor).items() if not name.startswith("_")}


def run_on_fakes(
    function: Callable[..., Any], args: tuple[Any, ...], replace: Callable[[Any], Any] | None = None
) -> Capture:
    """Capture `function` on fake tensors.

    `replace` takes the function and its fake arguments, and returns those to use instead.
    """
    leaves, structure = pytree.tree_flatten(args, lambda value: not is_container(value))
    if any(isinstance(leaf, numpy.ndarray) for leaf in leaves):
        raise TraceError("an argument is a NumPy array. Pass torch.from_numpy(array).")
    recorder, fake_mode = Recorder(_format_user_frame), detect_fake_mode(())
    interceptor = _Interceptor(recorder, fake_mode)
    leaves = [interceptor.add(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    fakes = pytree.tree_unflatten(leaves, structure)
    function, fakes = replace((function, fakes)) if replace else (function, fakes)
    with torch.set_grad_enabled(torch.is_grad_enabled()):
        state = get_mode_state()
        with use_eager_semantics(), fake_mode, use_python_dispatcher(), recorder, interceptor:
            with GeneratorMonitor(), use_eager_formulas():
                result = function(*fakes)
            result = pytree.tree_map_only(Tensor, interceptor.to_fake, result)
        if get_mode_state() != state:
            raise TraceError("the function leaves autograd or autocast switched on or off.")
    interceptor.check_inputs()
    outputs, inputs = _collect_outputs(result), recorder.inputs
    fresh = [output for output in outputs if not any(output is fake for fake in inputs)]
    module = recorder.finish(outputs)
    _check_constants(recorder)
    return Capture(
        module,
        inputs,
        interceptor.implicit_inputs,
        interceptor.offsets,
        [value for value in recorder.constants.values() if isinstance(value, Tensor)],
        interceptor.generators,
        result,
        any(tensor.requires_grad for tensor in fresh) or any(tensor.grad_fn for tensor in inputs),
    )


def _check_constants(recorder: Recorder) -> None:
    if any(map(get_version_count, recorder.borrowed)):
        raise TraceError(format_side_effect("modifies a NumPy array"))
    if any(map(is_fake, recorder.constants.values())):
        raise TraceError("the function makes a tensor in a way that tracing cannot follow.")


def _collect_outputs(result: Any) -> list[Tensor]:
    leaves = pytree.tree_leaves(result)
    for leaf in leaves:
        if not isinstance(leaf, Tensor) and any(map(is_fake, walk_references([leaf], {}))):
            raise TraceError(
                f"the function returns tensors inside a {type(leaf).__name__}, which a traced call "
                "cannot rebuild. Return lists, tuples and dicts."
            )
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _clear_memos_holding(fake: Tensor) -> None:
    """Clear each `lru_cache` that references `fake`. The dry run shares a library's caches."""
    # Servers freeze their heap before they fork, and frozen objects are not listed.
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    memos = [value for value in gc.get_objects() if type(value) is MEMO]
    if was_frozen:
        gc.freeze()
    for memo in memos:
        if any(
            value is fake
            for value in walk_references(gc.get_referents(memo), {}, follow_code=False)
        ):
            memo.cache_clear()


def _format_user_frame() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_INTERNAL):
        frame = frame.f_back
    return f'File "{frame.f_code.co_filename}", line {frame.f_lineno}' if frame else ""


def _create_trace_error(cause: str) -> TraceError:
    return TraceError(f"the function {cause} ({_format_user_frame()}). torch.compile can run it.")


class _Interceptor(torch.overrides.TorchFunctionMode):
    """Substitutes fakes for the real tensors that the function uses, so that none is modified."""

    def __init__(self, recorder: Recorder, fake_mode: Any):
        self._recorder, self._fake_mode = recorder, fake_mode
        self.implicit_inputs: list[ImplicitInput] = []
        self.offsets: set[int] = set()
        self.generators: list[torch.Generator] = []
        self._layouts: list[Any] = []
        self._attributes: list[dict[str, Any]] = []
        # The keys of these four are ids of tensors.
        self._input_indices: dict[int, int] = {}
        self._fakes: dict[int, Tensor] = {}
        self._real: dict[int, Tensor] = {}
        self._gradients: dict[int, Tensor | None] = {}

    def add(self, tensor: Tensor) -> Tensor:
        with disable_torch_function(), use_real_tensors(), self._fake_mode:
            if not is_ordinary(tensor):
                raise _create_trace_error(
                    "takes a lazy, sparse, quantised, conjugated or subclassed tensor"
                )
            fake = create_fake_like(tensor)
            self._layouts.append([*describe_layouts([fake]), get_storage_id(fake)])
        if not is_fake(tensor):
            vars(fake).update(get_user_attributes(tensor) | vars(fake))
        self._attributes.append(get_user_attributes(fake))
        self._input_indices[id(fake)], self._real[id(fake)] = len(self._input_indices), tensor
        self._recorder.add_input(fake)
        return fake

    def to_fake(self, tensor: Tensor) -> Tensor:
        if is_fake(tensor) and get_fake_mode(tensor) is not self._fake_mode:
            _clear_memos_holding(tensor)
            raise _create_trace_error(
                "keeps a tensor in a library's cache. Call it once before tracing it"
            )
        if is_fake(tensor) or is_transformed(tensor):
            return tensor
        if id(tensor) not in self._fakes:
            self._fakes[id(tensor)] = self.add(tensor)
            self.implicit_inputs.append(ImplicitInput(tensor))
        return self._fakes[id(tensor)]

    def check_inputs(self) -> None:
        for fake, before in zip(self._recorder.inputs, self._layouts, strict=True):
            if fake.is_leaf and fake.grad is not None:
                raise TraceError("the function accumulates into `grad`. Use torch.autograd.grad.")
            if [*describe_layouts([fake]), get_storage_id(fake)] != before:
                raise TraceError("the function changes the shape, strides or storage of an input.")
        for fake, attributes in zip(self._recorder.inputs, self._attributes, strict=True):
            for name in find_changed_names(get_user_attributes(fake), attributes):
                raise TraceError(f"the function rebinds the attribute {name!r} of an input.")

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        fakes, keywords = pytree.tree_map_only(Tensor, self.to_fake, (args, kwargs or {}))
        name = getattr(function, "__name__", "")
        if name in _BRANCHES:
            raise _create_trace_error("has control flow that depends on tensor data")
        if name in _READS.split():
            raise _create_trace_error(f"reads tensor data into Python or NumPy, through {name}")
        if fakes and id(fakes[0]) in self._input_indices:
            attribute = getattr(getattr(function, "__self__", None), "__name__", "")
            if name in ("__set__", "requires_grad_"):
                raise _create_trace_error(
                    f"rebinds the attribute {attribute or name[:-1]!r} of an input"
                )
            if (name, attribute) == ("__get__", "grad"):
                return self._get_gradient(fakes[0])
            if name == "storage_offset":
                self.offsets.add(self._input_indices[id(fakes[0])])
        result = self._call(function, fakes, keywords)
        # Otherwise `self.total += x` would bind the attribute to the fake.
        return args[0] if args and result is fakes[0] and isinstance(result, Tensor) else result

    def _call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.generators += filter(None, [kwargs.get("generator")])
        if isinstance(function, HigherOrderOperator):
            raise _create_trace_error(f"has control flow, in {function}")
        try:
            return function(*args, **kwargs)
        except get_data_dependent_errors() as error:
            raise _create_trace_error(
                f"reads tensor data, or has a size that depends on it: {error}"
            ) from None

    def _get_gradient(self, fake: Tensor) -> Tensor | None:
        """Return the gradient of `fake` as an implicit input, as training loops rebind `grad`."""
        if id(fake) not in self._gradients:
            real = self._real[id(fake)]
            gradient = real.grad if real.is_leaf else None
            self.implicit_inputs.append(ImplicitInput(gradient, self._input_indices[id(fake)]))
            self._gradients[id(fake)] = None if gradient is None else self.add(gradient)
        return self._gradients[id(fake)]
