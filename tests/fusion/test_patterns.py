"""Other compilers' fusion and NaN tests: values, kernel counts and promotions."""

import pytest
import torch
from agreement import check
from observation import list_kernels, record_compilations
from patterns import CASES, LARGE_CASES, NAN_CASES

import spotweld
from spotweld.graph.nodes import Product


def make_small_inputs(name, make_inputs):
    if name not in LARGE_CASES:
        return make_inputs()
    shapes = [
        (2, *tensor.shape[1:]) if tensor.dim() == 4 else tensor.shape
        for tensor in make_inputs("meta")
    ]
    return [torch.rand(shape) for shape in shapes]


@pytest.mark.parametrize(
    ("name", "function", "make_inputs", "limit"), CASES, ids=[c[0] for c in CASES]
)
def test_fusion(name, function, make_inputs, limit):
    with record_compilations() as seen:
        check(function, *make_small_inputs(name, make_inputs))
    # The limits are those of compilers that call a library for matmuls, and do not count them.
    products = sum(
        isinstance(node.op, Product)
        for compilation in seen
        for node in compilation.plan.graph.nodes
    )
    assert 1 <= len(list_kernels(seen)) <= (limit or 3) + products


@pytest.mark.parametrize(
    ("name", "function", "make_inputs", "is_safe"),
    [(name, function, make, safe) for name, function, make, _, safe in NAN_CASES],
    ids=[case[0] for case in NAN_CASES],
)
def test_promotion(name, function, make_inputs, is_safe):
    check(function, *make_inputs())
    promoted = spotweld.explain(function, *make_inputs()).promotions
    if name in ("nv_SiblingReduction", "bug_max_and_min_vouch_for_each_other"):
        assert len(promoted) == 1
    else:
        assert bool(promoted) == is_safe
