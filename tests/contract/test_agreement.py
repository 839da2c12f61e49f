"""The criterion that the other tests rely on accepts rounding, and nothing else."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_close, check

from spotweld.codegen.machine import get_host_machine
from spotweld.frontend.lowerings import products


def assert_values_close(actual, eager, exact):
    assert_close(torch.tensor(actual), torch.tensor(eager), lambda: torch.tensor(exact).double())


@pytest.mark.parametrize(
    ("actual", "eager", "exact"),
    [
        pytest.param([1.0, 2.0], [1.1, 2.0], [1.0, 2.0], id="more accurate than eager"),
        pytest.param([1.0, 1.01], [0.99, 1.0], [1.0, 1.0], id="the same error elsewhere"),
        pytest.param([math.inf, 1.0], [math.inf, 1.1], [1e30, 1.0], id="eager's overflow"),
    ],
)
def test_accepted(actual, eager, exact):
    assert_values_close(actual, eager, exact)


@pytest.mark.parametrize(
    ("actual", "eager", "exact"),
    [
        pytest.param([1.03], [1.01], [1.0], id="three times eager's error"),
        pytest.param([1e9, 1, 5], [1e9 + 128, 1, 1], [1e9, 1, 1], id="beside a huge element"),
        pytest.param([1.1] * 9, [1.1] + [1.0] * 8, [1.0] * 9, id="eager's worst error everywhere"),
        pytest.param([math.nan, 1.0], [1.0, 1.1], [1.0, 1.0], id="a NaN of its own"),
        pytest.param([1.0], [math.nan], [1.0], id="no NaN where eager has one"),
    ],
)
def test_refused(actual, eager, exact):
    with pytest.raises(AssertionError):
        assert_values_close(actual, eager, exact)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x @ x, (32, 32)),
        (lambda x: F.conv2d(x, x[:, :, :3, :3]), (8, 8, 12, 12)),
        (lambda x: F.scaled_dot_product_attention(x, x, x), (2, 2, 32, 32)),
    ],
    ids=["matmul", "convolution", "attention"],
)
def test_check_notices_a_contraction_that_falls_back(function, shape, monkeypatch):
    without_fma = replace(get_host_machine(), triple="x86_64", features=frozenset())
    monkeypatch.setattr(products, "get_host_machine", lambda: without_fma)
    with pytest.raises(AssertionError, match=r"mm|convolution|attention"):
        check(function, torch.randn(shape))
