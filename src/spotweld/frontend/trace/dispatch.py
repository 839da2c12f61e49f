"""Writes the function that `trace` returns, which checks its arguments and then launches."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from spotweld.errors import TraceError
from spotweld.frontend.calling import Function
from spotweld.frontend.trace.guards import Link, create_field_check, find_links
from spotweld.frontend.trace.interception import Capture, get_user_attributes, is_container
from spotweld.frontend.trace.objects import describe, is_same, walk_references
from spotweld.python_source import FunctionWriter
from spotweld.torch_internals.dispatch import FORWARD_AD_TEST
from spotweld.torch_internals.tensors import pytree


def raise_mismatch(subject: str, actual: Any, traced: Any) -> NoReturn:
    raise TraceError(
        f"{subject} is {actual!r}, but was {traced!r} when traced. Trace again for it."
    )


def _raise_replaced(link: Link) -> NoReturn:
    raise TraceError(
        f"{describe(link.container, link.key, link.owners)} has been replaced since tracing, "
        "and the "
        "call would use the old tensor. Update tensors in place, or trace again."
    )


def _check_no_tangents(*tensors: Any) -> None:
    duals = (torch.autograd.forward_ad.unpack_dual(tensor) for tensor in tensors)
    if any(dual.tangent is not None for dual in duals):
        raise TraceError("an input has a forward-mode gradient, which would be lost.")


_PRELUDE = {
    "is_grad_enabled": torch.is_grad_enabled,
    "forward_ad": torch.autograd.forward_ad,
    "check_no_tangents": _check_no_tangents,
    "is_same": is_same,
    "mismatch": raise_mismatch,
    "unflatten": pytree.tree_unflatten,
}


class DispatchWriter:
    """Generates the checks of Python values in the constructor, and the call itself in `link`."""

    def __init__(self, captured: Capture, function: Function, args: tuple[Any, ...]):
        self._code, self._result = FunctionWriter("traced", "*args"), captured.result
        self._constant = self._code.add_constant
        # For each input of the graph: its variable, and its name in messages.
        self._tensors: list[str] = []
        self.labels: list[str] = []
        self._unpack(args, "args", "args")
        self._add_implicit_inputs(captured)
        self._check_closure(captured, function, args)

    def link(self, slow_path: Function, fast_paths: Sequence[Any]) -> Function:
        """Return the generated function.

        `fast_paths` has a guard and a callable for each grad mode. Other calls go to `slow_path`.
        """
        tensors = ", ".join(self._tensors)
        self._code.add(
            f"if {FORWARD_AD_TEST}: check_no_tangents({tensors})",
            "test, run = fast_paths[is_grad_enabled()]",
            f"results = run({tensors}) if test({tensors}) else slow_path(args, {tensors})",
            f"return {self._format_result(self._result, itertools.count())}",
        )
        return self._code.build_script().define(
            _PRELUDE | {"slow_path": slow_path, "fast_paths": fast_paths}
        )

    def _require(self, actual: str, traced: Any, subject: str, test: str = "!=") -> None:
        expected, message = self._constant(traced), self._constant(subject)
        differs = f"{actual} {test} {expected}"
        differs += f" and not is_same({actual}, {expected})" if test == "is not" else ""
        self._code.add(f"if {differs}: mismatch({message}, {actual}, {expected})")

    def _require_object(self, actual: str, traced: Any, subject: str) -> None:
        self._require(actual, traced, subject, "is not")
        if check := create_field_check(traced, subject):
            self._code.add(f"{self._constant(check)}()")

    def _add_tensor(self, variable: str, label: str) -> None:
        self._tensors.append(variable)
        self.labels.append(label)

    def _unpack(self, value: Any, variable: str, label: str) -> None:
        if isinstance(value, Tensor):
            for name, attribute_value in get_user_attributes(value).items():
                attribute = f"getattr({variable}, {self._constant(name)}, None)"
                self._require_object(attribute, attribute_value, f"{label}.{name}")
            return self._add_tensor(variable, label)
        if not is_container(value):
            return self._require_object(variable, value, label)
        if variable != "args":
            self._require(f"type({variable})", type(value), f"the type of {label}")
        is_dict = isinstance(value, dict)
        keys = list(value if is_dict else range(len(value)))
        if is_dict:
            self._require(f"[*{variable}]", keys, f"the list of keys of {label}")
        else:
            self._require(f"len({variable})", len(keys), f"the length of {label}")
        parts = [f"{variable}_{index}" for index in range(len(keys))]
        self._code.add(f"[{', '.join(parts)}] = {variable}{'.values()' * is_dict}")
        for part, key in zip(parts, keys, strict=True):
            self._unpack(value[key], part, f"{label}[{key!r}]")

    def _add_implicit_inputs(self, captured: Capture) -> None:
        for index, implicit in enumerate(captured.implicit_inputs):
            if implicit.gradient_of is None:
                self._add_tensor(self._constant(implicit.tensor), "a tensor that it closes over")
                continue
            owner, variable = self._tensors[implicit.gradient_of], f"gradient_{index}"
            label = f"the grad of {self.labels[implicit.gradient_of]}"
            self._code.add(f"{variable} = getattr({owner}, 'grad', None)")
            if implicit.tensor is None:
                self._require(variable, None, label, "is not")
            else:
                self._add_tensor(variable, label)
        for index in captured.offsets:
            traced = captured.inputs[index].storage_offset()
            subject = f"the storage offset of {self.labels[index]}"
            self._require(f"{self._tensors[index]}.storage_offset()", traced, subject)

    def _check_closure(self, captured: Capture, function: Function, args: tuple[Any, ...]) -> None:
        """Emit checks of the modules' training flags, and of the references to closed-over tensors.

        All other Python values of `function` are frozen.
        """
        containers: dict[int, Any] = {}
        for module in [
            *walk_references([function], containers),
            *walk_references([args], dict(containers)),
        ]:
            if isinstance(module, torch.nn.Module):
                subject = f"the training flag of a {type(module).__name__}"
                self._require(f"{self._constant(module)}.training", module.training, subject)
        implicit = [entry for entry in captured.implicit_inputs if entry.gradient_of is None]
        for link in find_links([entry.tensor for entry in implicit], containers):
            raise_error = self._constant(functools.partial(_raise_replaced, link))
            expected = self._constant(link.value)
            self._code.add(f"if {self._format_lookup(link)} is not {expected}: {raise_error}()")

    def _format_lookup(self, link: Link) -> str:
        container, key = self._constant(link.container), self._constant(link.key)
        if isinstance(link.container, dict):
            return f"{container}.get({key})"
        if isinstance(link.container, list | collections.deque):
            return f"({container}[{key}] if len({container}) > {key} else None)"
        return f"getattr({container}, {key}, None)"

    def _format_result(self, result: Any, indices: Iterator[int]) -> str:
        """Return an expression that rebuilds `result` from the graph's outputs at `indices`."""

        def format_leaf(value: Any) -> str:
            if isinstance(value, Tensor):
                return f"results[{next(indices)}]"
            leaves, structure = pytree.tree_flatten(value)
            if structure.is_leaf():
                return self._constant(value)
            if isinstance(value, tuple):  # A named tuple, or one of torch.return_types.
                make = self._constant(getattr(value, "_make", type(value)))
                return f"{make}({self._format_result([*value], indices)})"
            return f"unflatten({self._format_result(leaves, indices)}, {self._constant(structure)})"

        return self._code.format_expression(result, format_leaf)
