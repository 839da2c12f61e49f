"""Corrects what Dynamo gets wrong outside a backend: calls that it rewrites, and its guards."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch


@functools.cache
def correct_dynamo_rewrites() -> None:
    """Patches Dynamo's handlers permanently, before any trace. Other backends are unaffected."""
    from torch._dynamo.variables import TensorVariable, TorchInGraphFunctionVariable

    handlers: Any = getattr(TorchInGraphFunctionVariable, "_get_handlers", dict)()
    corrections = {
        torch.addcdiv: _skip_decomposition,
        torch._foreach_lerp_: _skip_decomposition,
        torch.full: _infer_full_dtype,
    }
    for function, correction in corrections.items():
        if function in handlers:
            handlers[function] = _wrap_for_spotweld(correction, handlers[function])
    if original := getattr(TensorVariable, "var_getattr", None):
        TensorVariable.var_getattr = _wrap_for_spotweld(_keep_data_in_graph, original)  # type: ignore[method-assign]
    # Torch 2.14 finds methods in this table, and earlier versions by their names.
    methods = getattr(TensorVariable, "tp_methods", {})
    for name in ("addcmul_", "addcdiv_"):
        if original := getattr(TensorVariable, f"method_{name}", None):
            setattr(
                TensorVariable,
                f"method_{name}",
                handler := _wrap_for_spotweld(_skip_decomposition, original),
            )
            if name in methods:
                methods[name] = type(methods[name])(handler)


def guard_every_parameter() -> None:
    """A shortcut that torch 2.11 takes by default misses that `data` gave one other strides.

    Guards are built after the backend has returned, so this lasts, and applies to all backends.
    """
    if torch.__version__ < "2.13":
        torch._dynamo.config.skip_tensor_guards_with_matching_dict_tags = False


def _wrap_for_spotweld(
    correction: Callable[..., Any], original: Callable[..., Any]
) -> Callable[..., Any]:
    @functools.wraps(original)
    def handle(variable: Any, translator: Any, *args: Any, **kwargs: Any) -> Any:
        rewrite = functools.partial(original, variable, translator)
        wrapper = getattr(translator.output.compiler_fn, "_torchdynamo_orig_backend", None)
        backend = getattr(wrapper, "compiler_fn", wrapper)
        is_spotweld = getattr(backend, "__module__", "").startswith("spotweld.")
        return correction(rewrite, *args, **kwargs) if is_spotweld else rewrite(*args, **kwargs)

    return handle


def _skip_decomposition(rewrite: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Skips Dynamo's decomposition `rewrite`, whose intermediates round or overflow.

    Dynamo decomposes the call to keep the scale variable, which a constant scale does not need.
    """
    scale = kwargs.get("value") or (args[-1] if args else None)
    return None if scale is None or scale.is_python_constant() else rewrite(*args, **kwargs)


def _keep_data_in_graph(get_attribute: Callable[..., Any], name: str) -> Any:
    """With a source, an input's `data` is read again after the graph, without its in-place ops."""
    value = get_attribute(name)
    if name == "data":
        value.source = None
    return value


def _infer_full_dtype(
    rewrite: Callable[..., Any], size: Any, fill_value: Any, **kwargs: Any
) -> Any:
    """Sets the dtype from an integer or bool tensor `fill_value`. Dynamo would use a float."""
    from torch._dynamo.variables import ConstantVariable, TensorVariable

    is_inferred = "dtype" not in kwargs or kwargs["dtype"].as_python_constant() is None
    fill_dtype = fill_value.dtype if isinstance(fill_value, TensorVariable) else torch.float32
    if (
        is_inferred
        and "out" not in kwargs
        and not (fill_dtype.is_floating_point or fill_dtype.is_complex)
    ):
        kwargs["dtype"] = ConstantVariable.create(
            fill_dtype if fill_dtype is torch.bool else torch.int64
        )
    return rewrite(size, fill_value, **kwargs)
