"""Transposed convolution: infinite weights, and the forms that only saved programs generate."""

import pytest
import torch
import torch.nn.functional as F
from agreement import check
from saving import Model, save_and_load

# The shapes of the input and the weight, and the settings.
CASES = {
    "overlapping": ((2, 6, 30), (6, 4, 4), {"stride": 2, "padding": 1}),
    "grouped": ((1, 4, 24, 24), (4, 3, 4, 1), {"stride": (2, 3), "groups": 2}),
    "dilated": ((1, 6, 40), (6, 4, 3), {"dilation": 2}),
    "winograd": ((1, 32, 22, 22), (32, 32, 3, 3), {"padding": 1}),
    "strided and dilated": (
        (2, 4, 10, 9),
        (4, 3, 3, 2),
        {"stride": 2, "padding": (3, 0), "dilation": (3, 2), "output_padding": 1, "groups": 2},
    ),
    "volume": ((1, 16, 3, 4, 5), (16, 2, 2, 3, 2), {"stride": (2, 2, 1), "dilation": (2, 1, 2)}),
}


def make_case(name):
    input_shape, weight_shape, settings = CASES[name]
    op = getattr(F, f"conv_transpose{len(input_shape) - 2}d")
    x, weight = torch.randint(1, 5, input_shape) / 4, torch.randint(-4, 5, weight_shape) / 4
    infinite_weight = weight.clone()
    infinite_weight[2, 1].view(-1)[-1] = torch.inf
    return lambda x, weight: op(x, weight, **settings), x, weight, infinite_weight


@pytest.mark.parametrize("name", ["overlapping", "grouped", "dilated", "winograd"])
def test_an_infinite_weight_gives_eagers_result(name):
    function, x, weight, infinite_weight = make_case(name)
    compiled = check(function, x, weight)
    expected = function(x, infinite_weight)
    torch.testing.assert_close(compiled(x, infinite_weight), expected, equal_nan=True)


@pytest.mark.parametrize("name", CASES)
def test_any_form_is_saved(tmp_path, name):
    function, x, *weights = make_case(name)
    program = save_and_load(
        tmp_path, Model(lambda _, x, weight: function(x, weight)), (x, weights[0])
    )
    for weight in weights:
        torch.testing.assert_close(program(x, weight), function(x, weight))


def test_a_stride_and_a_dilation_with_dynamic_sizes(tmp_path):
    function, x, weight, _ = make_case("strided and dilated")
    model = Model(lambda self, x, _: function(x, self.weight), weight=weight)
    shapes = dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO), None
    program = save_and_load(tmp_path, model, (x, None), dynamic_shapes=shapes)
    for x in (torch.randn(3, 4, 5, 17), torch.randn(2, 4, 12, 3)):
        torch.testing.assert_close(program(x, None), function(x, weight))


def test_integers_are_saved(tmp_path):
    function, *args = make_case("overlapping")
    x, weight = ((tensor * 4).long() for tensor in args[:2])
    program = save_and_load(tmp_path, Model(lambda _, x, weight: function(x, weight)), (x, weight))
    assert program(x, weight).equal(function(x, weight))
