"""The fuzzers accept another order of summation, and detect bugs. Nothing is compiled here."""

import functools
import random

import pytest
import torch
from fuzz_rounding import ToleranceChecker
from fuzz_running import find_differences
from fuzz_scripts import draw_script, shrink
from fuzzing import GROWTH, build_function, compare, draw_program
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class ChangedProducts(TorchDispatchMode):
    """Applies `change` to the operands of each float matmul, and sums in float32 or wider."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op not in (aten.mm.default, aten.bmm.default) or not args[0].is_floating_point():
            return op(*args, **kwargs or {})
        wide = torch.promote_types(args[0].dtype, torch.float32)
        return op(*self.change(*(operand.to(wide) for operand in args))).to(args[0].dtype)


def reverse_summation(a, b):
    return a.flip(-1), b.flip(-2)


def without_the_last_term(a, b):
    return (a[..., :-1], b[..., :-1, :]) if a.size(-1) % 16 == 1 else (a, b)


def in_half_precision(a, b):
    return a.half().to(a.dtype), b


def find_failing_seeds(change, seeds):
    for seed in seeds:
        program = draw_program(random.Random(seed), product_share=1)
        function = build_function(program)

        def run_with_change(*args, function=function):
            with ChangedProducts(change):
                return function(*args)

        try:
            compare(program, run_with_change, function, GROWTH * program.is_dynamic)
        except AssertionError:
            yield seed


def test_another_order_of_summation_passes():
    assert list(find_failing_seeds(reverse_summation, range(40))) == []


@pytest.mark.parametrize("fault", [without_the_last_term, in_half_precision])
def test_a_faulty_product_fails(fault):
    assert next(find_failing_seeds(fault, range(60)), None) is not None


def test_a_sum_that_cancels_may_differ_by_its_rounding_and_no_more():
    terms = torch.rand(1000) * 1e4
    terms = torch.cat([terms, -terms.flip(0)])
    checker, expected = (
        ToleranceChecker(lambda: [terms.sin().mul(1e4).sum()]),
        terms.sin().mul(1e4).sum(),
    )
    assert checker.is_within_tolerance(0, expected + 1e-2, expected)
    assert not checker.is_within_tolerance(0, expected + 1e4, expected)


def test_scripts_may_use_another_kernel_for_attention():
    def compile(model, **options):
        return sdpa_kernel(SDPBackend.MATH)(functools.partial(model))

    for seed in range(20):
        descriptions = find_differences(draw_script(seed, product_share=1), compile)
        assert descriptions.keys() <= {"outputs: strides"}, seed


def test_a_script_that_fails_is_shrunk():
    def compile(model, **options):
        return lambda *args: {name: output.detach() for name, output in model(*args).items()}

    kind = "outputs: requires_grad"
    source = next(
        script
        for script in map(draw_script, range(20))
        if kind in find_differences(script, compile)
    )
    shrunk = shrink(source, kind, compile)
    assert kind in find_differences(shrunk, compile)
    assert shrunk.count("function(") == 1
    assert len(shrunk) < len(source) / 2
