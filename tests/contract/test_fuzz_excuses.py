"""The graph fuzzer skips only a failure that `aot_eager` also has, and only rarely."""

import collections
import random
from dataclasses import replace

import fuzzing
import pytest
import torch


def raise_error(error):
    def fail(_):
        raise error

    return fail


@pytest.fixture
def check(monkeypatch):
    """Checks a program whose two results each backend changes with the function of its name."""
    template = fuzzing.draw_program(random.Random(0), dynamic=False, product_share=0)
    lines = ["v0 = torch.arange(6.0).view(2, 3)", "v1 = v0 + 1"]
    program = replace(template, lines=lines, outputs=["v0", "v1"], is_traced=False)
    counts = collections.Counter()

    def check_with(**changes):
        def compile(function, backend, **_):
            return lambda *args: changes[backend](function(*args))

        monkeypatch.setattr(torch, "compile", compile)
        return fuzzing.check_program(program, counts)

    return check_with


def add_to_first(amount):
    return lambda results: [results[0] + amount, *results[1:]]


def add_to_all(results):
    return [result + 1 for result in results]


def transpose_layout(results):
    return [result.t().contiguous().t() for result in results]


@pytest.mark.parametrize("change", [add_to_first(1), transpose_layout, raise_error(KeyError("a"))])
def test_the_same_failure_is_reported_until_it_is_too_frequent(change, check):
    assert check(spotweld=list, aot_eager=change) is None
    for _ in range(fuzzing.EXCUSED_ALLOWANCE):
        assert "in the same way" in check(spotweld=change, aot_eager=change)
    with pytest.raises(AssertionError, match="too many are excused"):
        check(spotweld=change, aot_eager=change)


@pytest.mark.parametrize(
    ("change", "reference_change"),
    [
        (add_to_first(1), list),
        (add_to_first(1), add_to_first(2)),
        (add_to_all, add_to_first(1)),
        (add_to_first(1), transpose_layout),
        (add_to_first(1), raise_error(KeyError("a"))),
        (raise_error(KeyError("a")), add_to_first(1)),
        (raise_error(KeyError("a")), raise_error(KeyError("b"))),
        (raise_error(TypeError("a")), raise_error(ValueError("a"))),
    ],
)
def test_another_failure_is_not_excused(change, reference_change, check):
    with pytest.raises(AssertionError) as failure:
        check(spotweld=change, aot_eager=reference_change)
    assert failure.value.program
