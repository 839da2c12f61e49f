"""PyTorch's own samples of operators and modules, compared with eager.

By default a few operators and modules run on one sample in each form. With SPOTWELD_OPINFO=all,
every one runs on all its samples, which takes many hours; with a number, on that many of them.
Add -k to choose among them.
"""

import functools
import os

import pytest
import torch
from agreement import assert_agrees
from torch.func import functional_call
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from spotweld import CompilerError

# The imports would otherwise freeze torch.backends' flags for every other test.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

SAMPLES = os.environ.get("SPOTWELD_OPINFO")
# Their results are partly undefined, or depend on memory outside the sample.
UNDEFINED = ("empty", "resize", "as_strided", "jiterator", "max_unpool", "MaxUnpool")
# By name, with the reason: those on which compiling may raise. None may give a wrong value.
UNSUPPORTED = {
    "max_pool2d_with_indices_backward": "Dynamo's fake kernel fails on symbolic window sizes",
}
if torch.__version__ < "2.13":
    UNSUPPORTED["nanquantile"] = (
        "the fake kernel of torch 2.11 fails on a symbolic number of quantiles"
    )
# Eager's formulas for their second derivatives branch on the data, and so cannot be traced.
DIFFERENTIATED_ONCE = "index_reduce.prod", "scatter_reduce.prod"
# Cases in which eager has no result to compare with.
NO_REFERENCE = {
    "linalg.eig-gradient": "eager refuses a gradient that depends on the eigenvectors' phase",
    "nn.functional.grid_sample-bfloat16-reference": "eager's result changes from run to run",
}
# Reference inputs have extreme values, broadcasts and odd layouts.
FORMS = {
    "float32": {},
    "bfloat16": {"dtype": torch.bfloat16},
    "int64": {"dtype": torch.int64},
    "complex64": {"dtype": torch.complex64},
    "dynamic": {"dynamic": True},
    "gradient": {"requires_grad": True},
    "reference": {"is_reference": True},
}
if SAMPLES:
    FORMS |= {
        name: {"dtype": getattr(torch, name)} for name in ("float16", "float64", "uint8", "bool")
    }
    FORMS["bfloat16-gradient"] = FORMS["bfloat16"] | FORMS["gradient"]
    FORMS["bfloat16-reference"] = FORMS["bfloat16"] | FORMS["reference"]


def select_entries(entries, first, step):
    defined = [entry for entry in entries if not any(word in entry.name for word in UNDEFINED)]
    return defined if SAMPLES else defined[first::step]


def select_samples(samples):
    samples = list(samples)
    if SAMPLES == "all" or not samples:
        return samples
    step = -(-len(samples) // int(SAMPLES or 1))
    return samples[step // 2 :: step]


def generate_operator_cases():
    for index, (name, form) in enumerate(FORMS.items()):
        dtype = form.get("dtype", torch.float32)
        for op in select_entries(op_db, 2 * index, 14):
            has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
            if op.supports_dtype(dtype, "cpu") and (has_gradient or "requires_grad" not in form):
                case = f"{op.full_name}-{name}"
                skip = pytest.mark.skipif(case in NO_REFERENCE, reason=NO_REFERENCE.get(case, ""))
                yield pytest.param(op, form, id=case, marks=skip)


def generate_module_cases():
    for is_training, name in enumerate(("evaluation", "training")):
        for module in select_entries(module_db, 5 * is_training, 10):
            yield pytest.param(module, bool(is_training), id=f"{module.name}-{name}")


def compare(name, function, args, dynamic=False):
    torch.compiler.reset()
    compiled = torch.compile(function, backend="spotweld", dynamic=dynamic)
    try:
        assert_agrees(compiled, function, args)
    except (RuntimeError, Warning):
        if name not in UNSUPPORTED:
            raise
        pytest.xfail(UNSUPPORTED[name])


@pytest.mark.parametrize(("op", "form"), list(generate_operator_cases()))
def test_operator(op, form):
    def call_op(args, kwargs):
        return op.op(*args, **kwargs)

    make = op.reference_inputs if "is_reference" in form else op.sample_inputs
    dtype = form.get("dtype", torch.float32)
    for sample in select_samples(make("cpu", dtype, requires_grad="requires_grad" in form)):
        args = [(sample.input, *sample.args), sample.kwargs]
        compare(op.full_name, call_op, args, "dynamic" in form)


def list_twice_differentiable_ops():
    ops = (
        op for op in select_entries(op_db, 3, 16) if op.supports_autograd and op.supports_gradgrad
    )
    return [op for op in ops if torch.float64 in op.supported_backward_dtypes("cpu")]


def run_gradgradcheck(op, sample, compile):
    flat_inputs, tree_spec = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    grad_indices = [
        n for n, leaf in enumerate(flat_inputs) if getattr(leaf, "requires_grad", False)
    ]
    # The wrappers of the masked ops dispatch on the function's name.
    run = functools.wraps(op.op)(
        functools.partial(compile(lambda *args, **kwargs: op.op(*args, **kwargs)))
    )

    def call_op(*tensors):
        leaves = dict(enumerate(flat_inputs)) | dict(zip(grad_indices, tensors, strict=True))
        args, kwargs = tree_unflatten(leaves.values(), tree_spec)
        torch.manual_seed(0)
        results = sample.output_process_fn_grad(op.gradcheck_wrapper(run, *args, **kwargs))
        return tuple(result for result in tree_leaves(results) if result.requires_grad)

    settings = {"nondet_tol": op.gradcheck_nondet_tol, "fast_mode": True, "raise_exception": False}
    return torch.autograd.gradgradcheck(call_op, [flat_inputs[n] for n in grad_indices], **settings)


@pytest.mark.parametrize("op", list_twice_differentiable_ops(), ids=lambda op: op.full_name)
def test_second_derivative(op):
    for sample in select_samples(op.sample_inputs("cpu", torch.float64, requires_grad=True)):
        try:
            assert run_gradgradcheck(op, sample, lambda function: function)
        except (AssertionError, RuntimeError, ValueError) as error:
            pytest.skip(f"eager itself fails: {error}")
        torch.compiler.reset()
        compile = functools.partial(torch.compile, backend="spotweld")
        if op.full_name in DIFFERENTIATED_ONCE:
            with pytest.raises(CompilerError, match="higher derivative"):
                run_gradgradcheck(op, sample, compile)
        else:
            assert run_gradgradcheck(op, sample, compile)


@pytest.mark.parametrize(("info", "is_training"), list(generate_module_cases()))
def test_module(info, is_training):
    """Parameters and buffers are arguments, so that their gradients and updates are compared."""
    settings = {"requires_grad": is_training, "training": is_training}
    for sample in select_samples(info.module_inputs_func(info, "cpu", torch.float32, **settings)):
        constructor_input, forward_input = sample.constructor_input, sample.forward_input
        module = (
            info.module_cls(*constructor_input.args, **constructor_input.kwargs)
            .float()
            .train(is_training)
        )
        if info.is_lazy:
            module(*forward_input.args, **forward_input.kwargs)
        state = module.requires_grad_(is_training).state_dict(keep_vars=True)

        def call_module(state, args, kwargs, module=module):
            return functional_call(module, state, args, kwargs)

        compare(
            info.name, call_module, [dict(state), tuple(forward_input.args), forward_input.kwargs]
        )
