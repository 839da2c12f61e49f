"""Winograd's method must not leak an input through a weight of zero."""

import pytest
import torch
import torch.nn.functional as F
from agreement import check
from saving import Model, save_and_load

import spotweld


def convolve(x, weight):
    return F.conv2d(x, weight, padding=1)


def make_causal_weight(outputs=64):
    """Each pixel sees only those before it in row-major order."""
    weight = torch.randn(outputs, 32, 3, 3) / 10
    weight[:, :, 2], weight[:, :, 1, 1:] = 0, 0
    return weight


def assert_causal(function, x):
    for scale in (1, 1e20):
        changed = x.clone()
        changed.flatten(2)[..., 78:] = scale * torch.randn(1, 32, 66)
        assert function(changed).flatten(2)[..., :79].equal(function(x).flatten(2)[..., :79])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_masked_pixels_do_not_change_a_bit(layout):
    x = torch.randn(1, 32, 12, 12).to(memory_format=layout)
    weight = make_causal_weight(48).to(memory_format=layout)
    compiled = check(convolve, x, weight)
    assert_causal(lambda x: compiled(x, weight), x)


def test_masked_pixels_do_not_change_a_bit_when_saved(tmp_path):
    x, weight = torch.randn(1, 32, 12, 12), make_causal_weight()
    model = Model(lambda self, x, _: convolve(x, self.weight), weight=weight)
    program = save_and_load(tmp_path, model, (x, None))
    torch.testing.assert_close(program(x, None), convolve(x, weight))
    assert_causal(lambda x: program(x, None), x)


@pytest.mark.parametrize("sentinel", [1e4, -1e20])
def test_a_large_input_does_not_leak_through_pruned_weights(sentinel):
    x, weight = torch.randn(1, 32, 12, 12), torch.randn(320, 32, 3, 3) / 10
    weight[torch.rand_like(weight) < 0.5], x[0, 5, 6, 6] = 0, sentinel
    assert "Winograd" in spotweld.explain(convolve, x, weight).kernels[-1].schedule
    expected = convolve(x.double(), weight.double()).float()
    actual = torch.compile(convolve, backend="spotweld")(x, weight)
    torch.testing.assert_close(actual, expected, rtol=1.3e-5, atol=1.5e-5)
