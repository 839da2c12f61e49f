"""Stencils and depthwise convolutions: rows that share their loads, and padding with no masks."""

import pytest
import torch
import torch.nn.functional as F
from agreement import check
from observation import list_kernels, record_compilations
from torch import nn

from spotweld.codegen.cpu.schedule import schedule_region
from spotweld.codegen.cpu.tuning import get_tuning
from spotweld.codegen.machine import get_host_machine
from spotweld.graph.nodes import Map
from spotweld.kernel.terms import Load

TUNING = get_tuning(get_host_machine())


def make_integers(*shape):
    return torch.randint(-3, 4, shape).float()


def compile_regions(function, *args, **settings):
    with record_compilations() as recorded:
        check(function, *args, **settings)
    return [region for kernel in list_kernels(recorded) for region in kernel.regions]


def get_jammed_schedule(regions):
    (schedule,) = (
        candidate
        for candidate in (schedule_region(region, TUNING) for region in regions)
        if candidate.order
    )
    return schedule


def has_masks(regions):
    loads = (
        term.op
        for region in regions
        for term in region.collect_terms()
        if isinstance(term.op, Load)
    )
    return any(load.margins for load in loads)


@pytest.mark.parametrize("height", [40, 43])
def test_rows_of_a_stencil_share_their_loads(height):
    def apply_blur(x):
        return sum(x[i : i + height, j : j + 200] * (i + j) for i in range(4) for j in range(3))

    schedule = get_jammed_schedule(
        compile_regions(apply_blur, make_integers(height + 3, 202), identical=True)
    )
    assert len(schedule.region.writes) == max(TUNING.jammed_rows)


def test_rows_share_their_loads_before_a_batch_norm():
    def apply_layer(x, weight, mean, variance):
        return F.batch_norm(F.conv2d(x, weight, groups=24), mean, variance).relu()

    args = (
        make_integers(1, 24, 23, 29),
        make_integers(24, 1, 3, 3),
        torch.randn(24),
        torch.rand(24) + 1,
    )
    assert (
        len(get_jammed_schedule(compile_regions(apply_layer, *args)).region.writes)
        in TUNING.jammed_rows
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dynamic", [False, True])
def test_rows_share_their_loads_before_a_mean(dtype, dynamic):
    layer = nn.Conv2d(20, 20, 5, groups=20, dtype=dtype).requires_grad_(False)

    def squeeze(x):
        y = layer(x).relu()
        return y, y.mean((2, 3)), y * y.amax((2, 3), keepdim=True), torch.zeros_like(y)

    regions = compile_regions(squeeze, make_integers(2, 20, 24, 29).to(dtype), dynamic=dynamic)
    assert dynamic or len(get_jammed_schedule(regions).region.writes) >= min(TUNING.jammed_rows)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_large_window_needs_few_registers(layout):
    args = make_integers(1, 32, 26, 46).contiguous(memory_format=layout), make_integers(32, 1, 7, 7)
    schedule = get_jammed_schedule(
        compile_regions(lambda x, w: F.conv2d(x, w, groups=32), *args, identical=True)
    )
    terms = dict.fromkeys(term for copies in schedule.order for term in copies)
    positions = {term: index for index, term in enumerate(terms)}
    uses = (term for term in terms if term.op == Map("fma"))
    last_use = {operand: positions[term] for term in uses for operand in term.operands}
    spans = [(positions[term], end) for term, end in last_use.items() if isinstance(term.op, Load)]
    max_live = max(sum(start <= at < end for start, end in spans) for at in positions.values())
    assert max_live <= max(TUNING.jammed_rows) + 2


@pytest.mark.parametrize(
    ("added", "layer", "shape"),
    [
        ((3, 0), nn.Conv1d(12, 12, 4, groups=12), (2, 12, 70)),
        ((0, 1, 0, 1), nn.Conv2d(5, 9, 3, stride=2, padding=(2, 0)), (2, 5, 18, 21)),
        ((1, 2, 0, 1, 2, 1), nn.Conv2d(8, 8, 3, groups=8), (2, 5, 9, 11)),
    ],
    ids=["causal", "uneven", "channels too"],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_zeros_that_pad_added_are_put_in_memory(added, layer, shape, dynamic):
    model = nn.Sequential(nn.ZeroPad1d(added), layer).requires_grad_(False)
    assert not has_masks(compile_regions(model, make_integers(*shape), dynamic=dynamic))


def make_padded_convolution(added, value=0.0, **settings):
    return lambda x, weight: F.conv2d(F.pad(x, added, value=value), weight, **settings)


@pytest.mark.parametrize(
    "function",
    [
        make_padded_convolution((2, 0, 1, 3, 1, 0), padding=1),
        make_padded_convolution((1, 1, 1, 1, 0, 1), value=2.0),
        make_padded_convolution((2, -1, -2, 1, 0, 1)),
        lambda x, weight: F.conv2d(F.pad(x, (1, 1, 1, 1, 0, 1)).triu(), weight),
        lambda x, weight: F.conv2d(F.pad(x.mT, (1, 0, 2, 0, 0, 1)), weight),
    ],
    ids=["zeros", "another value", "cropped", "masked", "transposed"],
)
def test_any_padding_before_winograd(function):
    check(function, make_integers(2, 32, 11, 14), make_integers(40, 33, 3, 3), identical=True)
