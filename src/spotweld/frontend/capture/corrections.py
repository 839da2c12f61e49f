"""Corrects the graphs of Dynamo and AOTAutograd where they would differ from eager."""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import Parameter

from spotweld.torch_internals.ahead_of_time import find_input_view_results
from spotweld.torch_internals.patches import Patch, patch_fake_results
from spotweld.torch_internals.tensors import (
    detect_fake_mode,
    get_fake_mode,
    get_storage_id,
    get_version_count,
    has_symbols,
    is_fake,
    is_plain,
)

# Each takes its input and then parameters. Its second and third results are statistics.
_NORMS = """native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit
    _native_batch_norm_legit_functional _batch_norm_with_update
    _batch_norm_with_update_functional"""
_DETACHING = ("detach", "_get_data_attr")
_RESHAPING = ("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_")
_REFLECTIONS = {
    operator.lt: operator.gt,
    operator.le: operator.ge,
    operator.gt: operator.lt,
    operator.ge: operator.le,
    operator.eq: operator.eq,
    operator.ne: operator.ne,
}


def keep_float32_statistics() -> Patch:
    """Return a patch that keeps the statistics of mixed-precision norms in float32, as eager does.

    With 16-bit activations and float32 parameters, the fake CPU kernels round the statistics to 16
    bits, which makes the gradients inaccurate.
    """
    return patch_fake_results(_widen_statistics)


def _widen_statistics(op: Any, args: Any, kwargs: Any, result: Any) -> Any:
    if type(result) is not tuple or op.__name__.partition(".")[0] not in _NORMS.split():
        return result
    if not any(getattr(argument, "dtype", None) is torch.float32 for argument in args[1:]):
        return result
    with get_fake_mode(result[0]):
        return result[0], *(statistic.float() for statistic in result[1:3]), *result[3:]


def correct_floor_divisions(module: fx.GraphModule) -> None:
    """Specialize `module` on the operands of each float floor division, so Python computes it.

    Tracing floors the rounded quotient, which gives 10 for 1.0 // 0.1. Other operand values cause a
    recompile.
    """
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=operator.floordiv):
        is_integral = (
            isinstance(divisor := node.args[1], int | float) and float(divisor).is_integer()
        )
        if isinstance(node.meta.get("example_value"), torch.SymFloat) and not is_integral:
            with graph.inserting_before(node):
                node.args = fx.map_arg(node.args, lambda arg: graph.call_function(float, (arg,)))
            module.recompile()


def reflect_comparisons(module: fx.GraphModule) -> None:
    """Swap the operands of each comparison in `module` that has a parameter only on the right.

    Python calls a subclass's reflected method first, so that parameter determines the strides.
    """
    reflected = [node for node in module.graph.nodes if _is_reflected(node)]
    for node in reflected:
        node.target, node.args = _REFLECTIONS[node.target], node.args[::-1]
    if reflected:
        module.recompile()


def _is_reflected(node: fx.Node) -> bool:
    if node.op != "call_function" or node.target not in _REFLECTIONS:
        return False
    left, right = (getattr(operand, "meta", {}).get("example_value") for operand in node.args)
    return is_fake(left) and isinstance(right, Parameter) and not isinstance(left, Parameter)


def has_complex_view_result(module: fx.GraphModule) -> bool:
    """Return whether `module` returns a complex view of a real input, with symbolic sizes.

    AOTAutograd fails to rebuild such a view.
    """
    inputs = _get_plain_examples(module.graph.find_nodes(op="placeholder"))
    results = _get_plain_examples(module.graph.output_node().all_input_nodes)
    real = {get_storage_id(tensor) for tensor in inputs if not tensor.is_complex()}
    views = (tensor for tensor in results if tensor.is_complex() and get_storage_id(tensor) in real)
    return any(has_symbols(get_fake_mode(view)) for view in views)


def has_misdifferentiated_write(module: fx.GraphModule) -> bool:
    """Return whether `module` has a write that AOTAutograd would differentiate incorrectly.

    Such a write gives a history to a detached alias, or targets a tensor reshaped in place.
    """
    calls = [node for node in module.graph.nodes if node.op in ("call_method", "call_function")]
    names = {node: getattr(node.target, "__name__", node.target) for node in calls}
    detached = _get_plain_examples([node for node in calls if names[node] in _DETACHING])
    reshaped = _get_plain_examples([node for node in calls if names[node] in _RESHAPING])
    counts = Counter(map(get_storage_id, reshaped))
    return any(tensor.grad_fn for tensor in detached) or any(
        tensor.requires_grad and get_version_count(tensor) > counts[get_storage_id(tensor)]
        for tensor in reshaped
    )


def has_overlapping_out(module: fx.GraphModule) -> bool:
    """Return whether an `out` in `module` overlaps an operand at another offset.

    Eager raises an error for that, which functionalization would suppress.
    """
    for node in module.graph.nodes:
        if isinstance(out := node.kwargs.get("out"), fx.Node):
            operands = _get_plain_examples(node.all_input_nodes)
            pairs = itertools.product(_get_plain_examples([out]), operands)
            if any(itertools.starmap(_has_partial_overlap, pairs)):
                return True
    return False


def _has_partial_overlap(first: Tensor, second: Tensor) -> bool:
    """Return whether `first` and `second` overlap partly. Like eager, test only dense tensors."""
    if get_storage_id(first) != get_storage_id(second) or first.dtype is not second.dtype:
        return False
    shift = second.storage_offset() - first.storage_offset()
    is_dense = first.is_contiguous() and second.is_contiguous()
    return is_dense and shift != 0 and -second.numel() < shift < first.numel()


def _get_plain_examples(nodes: list[fx.Node]) -> list[Tensor]:
    examples: list[Any] = [node.meta.get("example_value") for node in nodes]
    return [example for example in examples if is_fake(example) and is_plain(example)]


def rebase_views(graph: fx.Graph) -> None:
    """Make `graph` return views of a modified input itself, rather than of its new value.

    With symbolic sizes AOTAutograd rebuilds views from their storage offsets, and the new value's
    offset differs from the input's.
    """
    stores = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    inputs = {store.args[1]: store.args[0] for store in stores}

    def rebase_view(node: fx.Node) -> Any:
        if node in inputs:
            return inputs[node]
        aliases = node.target is operator.getitem or getattr(node.target, "is_view", False)
        if not (aliases and (base := rebase_view(node.all_input_nodes[0]))):
            return None
        view = graph.node_copy(node)
        view.update_arg(0, base)
        args, kwargs = fx.map_arg((view.args, view.kwargs), lambda operand: operand.meta["val"])
        with detect_fake_mode([stores[0].meta["val"]]):
            view.meta["val"] = view.target(*args, **kwargs)  # type: ignore[operator]
        return view

    output: Any = graph.output_node()
    for index in find_input_view_results() if stores else ():
        results = list(output.args[0])
        with graph.inserting_before(stores[0]):
            results[index] = rebase_view(results[index]) or results[index]
        output.args = (tuple(results),)
