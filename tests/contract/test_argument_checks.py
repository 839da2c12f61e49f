"""Calls that eager rejects and that its fake kernels accept."""

import pytest
import torch
import torch.nn.functional as F
from agreement import check
from saving import Model, save_and_load

import spotweld
from spotweld.frontend.capture.corrections import has_overlapping_out

INDEX = torch.tensor([0, 2])
# Each takes a float32 tensor of shape [4, 3].
INVALID_CALLS = {
    "complex dtypes": lambda x: torch.complex(x, x.double()),
    "complex out": lambda x: torch.complex(x.double(), x.double(), out=x.cfloat()),
    "aminmax out": lambda x: torch.aminmax(x, dim=0, out=(x[0].clone(), x[0].double())),
    "take out": lambda x: torch.take(x.long(), index := INDEX.clone(), out=index),
    "bucketize": lambda x: torch.bucketize(x, x),
    "index_add rank": lambda x: x.index_add(0, INDEX, x[0, :2]),
    "index_add shape": lambda x: x.index_add(0, INDEX, x[:2, :1]),
    "index_copy dtype": lambda x: x.index_copy(0, INDEX, x[:2].double()),
    "index_select dtype": lambda x: x.index_select(0, INDEX.float()),
    "index_put dtype": lambda x: x.index_put_((INDEX,), x[:2].double()),
    "index_put mask": lambda x: x.index_put((x[:3, 0] > 0,), x[0]),
    "index_put shape": lambda x: x[:, :1].index_put((INDEX,), x[:2]),
    "put": lambda x: x.put(INDEX, x[0]),
    "select_scatter": lambda x: x.select_scatter(x[0], 0, 9),
    "slice_scatter": lambda x: x.slice_scatter(x, 0, 1),
    "addmm": lambda x: torch.addmm(x, x, x.T[:, :1]),
    "softmax dim": lambda x: x.softmax(-7),
    "softmax dtype": lambda x: x.long().softmax(0),
    "logaddexp dtype": lambda x: torch.logaddexp(x.long(), x.long()),
    "max of an empty dimension": lambda x: x[:0, :0].max(0),
    "min of an empty dimension": lambda x: x[:0, :0].min(1, keepdim=True),
    "argmax dtype": lambda x: (x > 0).argmax(),
    "layer_norm dtype": lambda x: F.layer_norm(x.double(), [3], x[0]),
    "group_norm shape": lambda x: torch.native_group_norm(x, x[0, :1], None, 4, 3, 1, 1, 0.5),
    "soft_margin_loss": lambda x: F.soft_margin_loss(x[:, :1], x),
    "smooth_l1_loss": lambda x: F.smooth_l1_loss(x, x, beta=-1.0),
    "mvlgamma": lambda x: x.mvlgamma(0),
    "dilation": lambda x: F.conv1d(x[None], x[None], dilation=0),
    "interpolate": lambda x: F.interpolate(x[None], 0, mode="linear", align_corners=True),
    "grid_sample": lambda x: F.grid_sample(
        x[None, None], x[None, None, :, :2].double(), align_corners=True
    ),
}


@pytest.mark.parametrize("name", INVALID_CALLS)
def test_an_invalid_call_raises_eagers_error(name):
    function = INVALID_CALLS[name]
    with pytest.raises((RuntimeError, IndexError)) as expected:
        function(torch.rand(4, 3))
    with pytest.raises(expected.type) as actual:
        torch.compile(function, backend="spotweld")(torch.rand(4, 3))
    assert str(actual.value) == str(expected.value)


def test_a_saved_max_refuses_an_empty_dimension_when_its_result_is_empty_too(tmp_path):
    sizes = {0: torch.export.Dim("rows", min=0), 1: torch.export.Dim("columns", min=0)}
    model, path = Model(lambda _, x, y: x.max(0)[0]), tmp_path / "model.spotweld"
    spotweld.save(spotweld.export(model, (torch.rand(4, 3), None), None, [sizes, None]), path)
    program = spotweld.load(path)
    assert program(torch.rand(4, 0), None).shape == (0,)
    with pytest.raises(ValueError, match="must"):
        program(torch.rand(0, 0), None)


def test_dynamic_sizes_are_checked_on_every_call(tmp_path):
    def add_rows(x, source):
        return x.index_add(0, INDEX, source)

    args = torch.randn(4, 5), torch.randn(2, 5)
    shapes = [{1: torch.export.Dim.AUTO}] * 2
    program = save_and_load(
        tmp_path, Model(lambda _, *args: add_rows(*args)), args, dynamic_shapes=shapes
    )
    for run in (check(add_rows, *args, dynamic=True), program):
        with pytest.raises((RuntimeError, ValueError)):
            run(torch.randn(4, 7), torch.randn(2, 3))


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("is_saved", [False, True])
def test_istft_refuses_windows_that_leave_a_gap(tmp_path, center, is_saved):
    def compute_istft(pairs, window):
        return torch.istft(torch.view_as_complex(pairs), 16, 16, window=window, center=center)

    pairs, window = torch.randn(9, 5, 2), torch.hamming_window(16)
    if is_saved:
        run = save_and_load(tmp_path, Model(lambda _, *args: compute_istft(*args)), (pairs, window))
    else:
        run = torch.compile(compute_istft, backend="spotweld")
    torch.testing.assert_close(run(pairs, window), compute_istft(pairs, window))
    with pytest.raises(RuntimeError, match="window overlap add min"):
        run(pairs, torch.hann_window(16))


def test_istft_accepts_a_gap_in_the_part_that_it_trims():
    def compute_istft(spectrum, window):
        return torch.istft(spectrum, 16, 4, 12, window), torch.istft(
            spectrum, 16, 4, 12, window, length=30
        )

    args = torch.randn(2, 9, 8, dtype=torch.complex64), torch.hann_window(12)
    torch.testing.assert_close(
        torch.compile(compute_istft, backend="spotweld")(*args), compute_istft(*args)
    )


@pytest.mark.parametrize(("start", "expected"), [(0, False), (1, True), (3, False)])
def test_an_out_that_partly_overlaps_an_operand_is_detected(start, expected):
    results = []

    def record_overlap(module, examples):
        results.append(has_overlapping_out(module))
        return lambda *args: [None]

    torch.compile(lambda x: torch.neg(x[:3], out=x[start:][:3]), backend=record_overlap)(
        torch.ones(6)
    )
    assert results == [expected]


def test_an_out_tensor_that_partly_overlaps_an_operand():
    run = torch.compile(lambda x: torch.add(x[:-1], 1, out=x[1:]), backend="spotweld")
    with pytest.raises(RuntimeError, match="single memory location"):
        run(torch.ones(5))
