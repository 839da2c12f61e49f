"""Matmuls that skip the zeros of their activations."""

import pytest
import torch
from saving import HOST_TARGETS, Model, save_and_load
from torch import nn
from torch.testing import assert_close

from spotweld.frontend.export import packing

pytestmark = pytest.mark.parametrize("target", HOST_TARGETS)
ANY_ROWS = {0: torch.export.Dim("rows")}, None


def make_sparse(*shape, density=0.3):
    """Returns a tensor with a fraction `density` of nonzeros. Its zeros have either sign."""
    return torch.randn(shape) * (torch.rand(shape) < density)


def make_linear_model(depth, columns):
    return Model(lambda m, x, y: m.layer(x), layer=nn.Linear(depth, columns))


@pytest.mark.parametrize(("depth", "columns"), [(64, 64), (448, 192), (1216, 128)])
def test_a_row_does_not_depend_on_the_zeros_of_the_others(tmp_path, target, depth, columns):
    model, args = make_linear_model(depth, columns), (torch.randn(20, depth), None)
    program = save_and_load(tmp_path, model, args, targets=[target], dynamic_shapes=ANY_ROWS)
    for rows in (*range(1, 16), 49, 197):
        for density in (0, 0.02, 0.3):
            x, among_dense = make_sparse(rows, depth, density=density), torch.randn(rows, depth)
            among_dense[-1] = x[-1]
            result = program(x, None)
            assert_close(result, model(x, None))
            assert torch.equal(result[-1], program(among_dense, None)[-1])


def test_values_that_are_not_finite_or_are_subnormal_are_not_zeros(tmp_path, target):
    model, x = Model(lambda m, x, y: x @ m.w, w=torch.rand(128, 64) + 1), torch.zeros(31, 128)
    x[3, 0], x[4, 63], x[9, 64], x[30, 127] = torch.nan, torch.inf, -torch.inf, 1e-42
    result = save_and_load(tmp_path, model, (x, None), targets=[target])(x, None)
    assert_close(result, model(x, None), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_zero_still_meets_a_weight_that_is_not_finite(tmp_path, target, value):
    """The two layers differ only in the weight `value`, so they must not share their code."""
    layers = nn.Sequential(
        nn.Linear(320, 320), nn.Threshold(0.5, 0), nn.Linear(320, 320), nn.Threshold(0.5, 0)
    )
    layers[0].weight.data[7], layers[0].bias.data[7], layers[2].weight.data[5, 7] = 0, 0, value
    model, x = Model(lambda m, x, y: m.layers(x), layers=layers), make_sparse(24, 320)
    result = save_and_load(tmp_path, model, (x, None), targets=[target])(x, None)
    assert result[:, 5].isnan().all()
    assert_close(result, model(x, None), equal_nan=True)


def test_zeros_are_left_out_only_where_they_are_many(tmp_path, monkeypatch, target):
    """An infinite weight that is treated as finite shows whether its term was skipped."""
    monkeypatch.setattr(packing, "_is_finite", lambda _: True)
    model, many, few = make_linear_model(128, 64), make_sparse(24, 128), torch.randn(24, 128)
    model.layer.weight.data[:, 70], many[:, 70], few[:, 70] = torch.inf, -0.0, 0
    program = save_and_load(tmp_path, model, (many, None), targets=[target])
    assert program(many, None).isfinite().all() and program(few, None).isnan().all()


@pytest.mark.parametrize(("window", "stride"), [(1, 1), (3, 1), (3, 2)])
def test_convolutions(tmp_path, target, window, stride):
    layer = nn.Conv2d(64, 128, window, stride, window // 2)
    model, x = (
        Model(lambda m, x, y: m.layer(x), layer=layer),
        make_sparse(2, 64, 13, 18, density=0.05),
    )
    program = save_and_load(tmp_path, model, (x, None), targets=[target])
    assert_close(program(x, None), model(x, None))
