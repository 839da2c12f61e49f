"""What it means for a compiled function to agree with eager PyTorch."""

import contextlib
import copy
import functools
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from spotweld import pipeline
from spotweld.frontend.lowerings import products
from spotweld.graph.dtypes import bfloat16
from spotweld.graph.nodes import Call, CallKind

# dtype -> (rtol, atol)
TOLERANCE = {
    torch.float64: (1e-7, 1e-9),
    torch.float32: (1.3e-5, 1.5e-5),
    torch.float16: (2e-3, 1e-4),
    torch.bfloat16: (1.6e-2, 1e-4),
}
# One formula's rounding errors may be this many times another's by chance.
MAX_ERROR_RATIO = 2
CONTRACTIONS = {CallKind.PRODUCT, CallKind.CONVOLUTION, CallKind.ATTENTION}


def list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def copy_inputs(tree, widen=False):
    """Copies the tensors in `tree` with their strides, and in float64 if `widen` is set."""

    def copy_tensor(tensor):
        dtype = torch.float64 if widen and tensor.dtype in TOLERANCE else tensor.dtype
        duplicate = tensor.detach().to(dtype, copy=True)
        if tensor.layout is torch.strided and 0 not in tensor.stride():
            with contextlib.suppress(RuntimeError):  # Its elements overlap.
                duplicate = duplicate.new_empty_strided(tensor.shape, tensor.stride()).copy_(
                    duplicate
                )
        return duplicate.requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, copy_tensor, tree)


def _get_storage_address(tensor):
    has_memory = tensor.layout is torch.strided and tensor.numel()
    return tensor.untyped_storage().data_ptr() if has_memory else object()


def observe(function, args):
    """Calls `function` on `args`. Returns outputs, final inputs and gradients, and the aliasing."""
    torch.manual_seed(0)
    outputs, inputs = list_tensors(function(*args)), list_tensors(args)
    aliases = [
        [
            _get_storage_address(output) == _get_storage_address(earlier)
            for earlier in inputs + outputs[:index]
        ]
        for index, output in enumerate(outputs)
    ]
    roots = [output for output in outputs if output.requires_grad]
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    gradients = []
    if roots and leaves:
        seeds = [torch.linspace(0.5, 1.5, root.numel()).view(root.shape).to(root) for root in roots]
        gradients = torch.autograd.grad(roots, leaves, seeds, materialize_grads=True)
    observed = [*outputs, *inputs, *(gradient.to_dense().contiguous() for gradient in gradients)]
    return [tensor.detach() for tensor in observed], aliases


def assert_close(actual, expected, exact=None):
    """Asserts that `actual` is close to eager's result `expected`, or is as accurate as it.

    `exact` is a function that gives the result in float64.
    """
    rtol, atol = TOLERANCE.get(expected.dtype, (None, None))
    try:
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    except AssertionError:
        same_dtype_and_shape = (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if exact is None or expected.dtype not in TOLERANCE or not same_dtype_and_shape:
            raise
        if not _is_as_accurate(actual.double(), expected.double(), exact().double(), rtol, atol):
            raise


def assert_meets_criterion(actual, function, /, *args, **kwargs):
    """Applies `assert_close` to each tensor of `actual`, against eager's call of `function`.

    For the exact result, the arguments are widened, and so is `function` if it is a module.
    """

    @functools.cache
    def compute_exact():
        is_module = isinstance(function, torch.nn.Module)
        wide_function = copy.deepcopy(function).double() if is_module else function
        wide_args, wide_kwargs = copy_inputs((args, kwargs), widen=True)
        return list_tensors(wide_function(*wide_args, **wide_kwargs))

    pairs = zip(list_tensors(actual), list_tensors(function(*args, **kwargs)), strict=True)
    for index, pair in enumerate(pairs):
        assert_close(*pair, lambda index=index: compute_exact()[index])


def _is_as_accurate(actual, expected, exact, rtol, atol):
    """Checks the elements of `actual` that are close to neither `expected` nor `exact`.

    Where terms cancel, two good formulas have unrelated errors, so one element's error cannot be
    bounded by eager's at that element. The maximum and the mean errors are compared. Each is
    relative to its own element or to the median one, so that a huge element hides no other error.
    """
    agrees = actual.isclose(expected, rtol, atol, equal_nan=True)
    measurable = expected.isfinite() & exact.isfinite()
    if not (agrees | measurable).all():
        return False
    mismatched = ~(agrees | actual.isclose(exact, rtol, atol))[measurable]
    if not mismatched.any():
        return True
    size = exact[measurable].abs()
    scale = size.clamp(min=max(size.median(), atol))
    actual_errors, eager_errors = (
        (result - exact)[measurable].abs() / scale for result in (actual, expected)
    )
    return (
        actual_errors[mismatched].max() <= MAX_ERROR_RATIO * eager_errors.max()
        and actual_errors.mean() <= MAX_ERROR_RATIO * eager_errors.mean()
    )


def assert_identical(actual, expected):
    """Asserts that `actual` and `expected` are bitwise equal, except for the bits of a NaN."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    zero = expected == 0
    assert actual[zero].signbit().equal(expected[zero].signbit()), "the sign of a zero differs"


def assert_same_strides(actual, expected):
    if expected.layout is torch.strided and expected.numel():
        triples = zip(actual.stride(), expected.stride(), expected.shape, strict=True)
        same = all(
            actual_stride == expected_stride
            for actual_stride, expected_stride, size in triples
            if size > 1
        )
        assert same, f"strides {actual.stride()}, in eager {expected.stride()}"


def assert_agrees(compiled, function, args, identical=False):
    actual_values, aliases = observe(compiled, copy_inputs(args))
    expected_values, eager_aliases = observe(function, copy_inputs(args))
    assert aliases == eager_aliases, f"output aliasing is {aliases}, in eager {eager_aliases}"
    for index, (actual, expected) in enumerate(zip(actual_values, expected_values, strict=True)):
        if identical:
            assert_identical(actual, expected)
        else:
            assert_close(
                actual, expected, lambda n=index: observe(function, copy_inputs(args, True))[0][n]
            )
        assert_same_strides(actual, expected)


@contextlib.contextmanager
def record_graphs():
    """Yields a list of the graphs that are compiled inside the `with` block."""
    graphs, compile_graph = [], pipeline.compile_graph

    def record(graph, **settings):
        graphs.append(graph)
        return compile_graph(graph, **settings)

    with mock.patch.object(pipeline, "compile_graph", record):
        yield graphs


def _is_library_only(call):
    """Returns whether `call` is a contraction that always falls back (see docs/products.md)."""
    if call.op.kind not in CONTRACTIONS or call.op.refusal:
        return False
    machine, dtype = products.get_host_machine(), call.operands[0].dtype
    has_matrix_unit = (
        "apple" in machine.triple
        or ("amx-tile" in machine.features and dtype.bytes < 4)
        or (dtype is bfloat16 and not machine.features.isdisjoint({"avx512bf16", "bf16"}))
    )
    return call.operands[0].device != "cpu" or "backward" in call.origin.op or has_matrix_unit


def get_fallback_ops(graphs):
    """Returns the fallback op names in `graphs`, except contractions that must fall back."""
    calls = [node for graph in graphs for node in graph.nodes if isinstance(node.op, Call)]
    fallbacks = [call for call in calls if call.op.reason and not _is_library_only(call)]
    return {(call.origin.op.split(".")[:2])[-1] for call in fallbacks}


def check(function, *args, identical=False, library="", **settings):
    """Compiles `function` as one graph, which must match eager and fall back only for `library`."""
    torch._dynamo.reset()
    compiled = torch.compile(function, backend="spotweld", **{"fullgraph": True, **settings})
    with record_graphs() as graphs:
        assert_agrees(compiled, function, args, identical)
    assert graphs, "nothing was compiled"
    assert get_fallback_ops(graphs) == set(library.split()), get_fallback_ops(graphs)
    return compiled
