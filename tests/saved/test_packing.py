"""Weights that are prepacked as panels."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_meets_criterion
from saving import HOST_TARGETS, Model, save_and_load
from torch import nn
from torch.testing import assert_close

from spotweld.codegen.cpu.products import planning
from spotweld.runtime.saved.container import read


@pytest.fixture
def in_place(monkeypatch):
    """Records, for each planned matmul, whether it reads prepacked panels in place."""
    is_prepacked, add = [], planning._Planner.add_product

    def record(planner, term):
        is_prepacked.append(bool(planner.blocking.stored))
        add(planner, term)

    monkeypatch.setattr(planning._Planner, "add_product", record)
    return is_prepacked


def assert_as_accurate_as_eager(program, model, x):
    with torch.no_grad():
        result, eager = program(x, None), model(x, None)
        exact = copy.deepcopy(model).double()(x.double(), None)
    assert_meets_criterion(result, model, x, None)
    assert (result - exact).norm() <= 3 * (eager - exact).norm()


@pytest.mark.parametrize("target", HOST_TARGETS)
@pytest.mark.parametrize(("depth", "columns"), [(3, 64), (387, 192), (1000, 128)])
def test_every_number_of_rows(tmp_path, in_place, target, depth, columns):
    model = Model(lambda m, x, y: m.layer(x).relu(), layer=nn.Linear(depth, columns))
    shapes = {0: torch.export.Dim("rows")}, None
    args = torch.randn(20, depth), None
    program = save_and_load(tmp_path, model, args, targets=[target], dynamic_shapes=shapes)
    assert set(in_place) == {True}
    for rows in (*range(16), 49, 50, 197):
        assert_as_accurate_as_eager(program, model, torch.randn(rows, depth))


def apply_heads(model, x, size):
    return model.a(x).unflatten(1, (-1, size)).transpose(0, 1) * model.b(x)[:, :size]


FUNCTIONS = {
    "siblings": (lambda m, x, y: F.silu(m.a(x)) * m.b(x), True),
    "chain": (lambda m, x, y: m.narrow(m.a(x).tanh()), True),
    "rows_of_a_result": (lambda m, x, y: m.a(x).softmax(1), True),
    "transposed_result": (lambda m, x, y: m.a(x).T.contiguous(), True),
    "one_row": (lambda m, x, y: m.a(x)[7], True),
    "chunks": (lambda m, x, y: torch.mul(*m.a(x).chunk(3, 1)[1:]), None),
    "odd_columns": (lambda m, x, y: m.a(x)[:, 5:77:3], None),
    "heads_of_32": (lambda m, x, y: apply_heads(m, x, 32), None),
    "heads_of_48": (lambda m, x, y: apply_heads(m, x, 48), None),
    "heads_of_24": (lambda m, x, y: apply_heads(m, x, 24), None),
    "used_twice": (lambda m, x, y: m.a(x)[:30] + m.a(x[30:60] * 2), True),
    "also_read": (lambda m, x, y: m.a(x) + m.a.weight[:, 3], False),
    "used_both_ways": (lambda m, x, y: m.a(x) @ m.a.weight, False),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_what_is_fused_around_the_product(tmp_path, in_place, name):
    function, is_in_place = FUNCTIONS[name]
    layers = {"a": nn.Linear(40, 192), "b": nn.Linear(40, 192), "narrow": nn.Linear(192, 64)}
    model, x = Model(function, **layers), torch.randn(250, 40)
    assert_as_accurate_as_eager(save_and_load(tmp_path, model, (x, None)), model, x)
    assert is_in_place is None or set(in_place) == {is_in_place}


@pytest.mark.parametrize("target", HOST_TARGETS)
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(20, 64, 3, 2, 1), (2, 20, 99)),
        (nn.Conv2d(3, 64, 7, 2, 3), (1, 3, 33, 30)),
        (nn.Conv2d(24, 128, 1, 2), (2, 24, 9, 9)),
        (nn.Conv2d(40, 64, 3, padding=1), (1, 40, 31, 45)),
        (nn.Conv2d(33, 192, 3, padding=1), (3, 33, 9, 11)),
        (nn.Conv3d(4, 64, (2, 3, 3), dilation=(1, 2, 1)), (1, 4, 5, 9, 9)),
    ],
    ids=["1d", "stem", "pointwise", "winograd", "winograd_in_groups", "3d"],
)
def test_convolutions(tmp_path, in_place, target, layer, shape):
    model, x = Model(lambda m, x, y: m.layer(x).relu(), layer=layer), torch.randn(shape)
    program = save_and_load(tmp_path, model, (x, None), targets=[target])
    assert set(in_place) == {True}
    assert_as_accurate_as_eager(program, model, x)
    x.view(-1)[x.numel() // 3] = torch.inf
    assert_meets_criterion(program(x, None), model, x, None)


@pytest.mark.parametrize("target", HOST_TARGETS)
@pytest.mark.parametrize("name", ["siblings", "chain", "one_row", "heads_of_32", "odd_columns"])
@pytest.mark.parametrize(("rows", "depth"), [(13, 2 * 403), (250, 40)])
def test_bfloat16_weights_in_pairs(tmp_path, in_place, target, name, rows, depth):
    function, is_in_place = FUNCTIONS[name]
    layers = {"a": nn.Linear(depth, 192), "b": nn.Linear(depth, 192), "narrow": nn.Linear(192, 64)}
    model, x = Model(function, **layers).bfloat16(), torch.randn(rows, depth).bfloat16()
    program = save_and_load(tmp_path, model, (x, None), targets=[target])
    assert_meets_criterion(program(x, None), model, x, None)
    assert is_in_place is None or set(in_place) == {True}


def test_the_gaps_between_panels_are_zeros(tmp_path):
    model = Model(lambda m, x, y: x @ m.w, w=torch.ones(30, 64))
    save_and_load(tmp_path, model, (torch.randn(20, 30), None))
    data = read(tmp_path / "model.spotweld").data.view("float32")
    assert set(data) == {0, 1} and data.sum() == 30 * 64


def test_a_tied_weight_is_stored_once(tmp_path):
    table, head = nn.Embedding(640, 64), nn.Linear(64, 640, bias=False)
    head.weight = table.weight
    model, ids = Model(lambda m, x, y: m.head(m.table(x)), table=table, head=head), torch.arange(20)
    assert_close(save_and_load(tmp_path, model, (ids, None))(ids, None), model(ids, None))
    assert len(read(tmp_path / "model.spotweld").data) < 1.1 * table.weight.nbytes


def sample_layer(rng, channels):
    """Returns a random layer with `channels` input channels, and its output channel count."""
    out_channels = rng.choice([8, 16, 24, 48, 64, 128, 192])
    window, stride = rng.choice([1, 1, 2, 3, 3, 5]), rng.choice([1, 1, 2])
    choices = [
        (
            nn.Conv2d(channels, out_channels, window, stride, window // 2, bias=rng.random() < 0.5),
            out_channels,
        ),
        (nn.Conv2d(channels, out_channels, 3, padding=rng.choice([1, 2])), out_channels),
        (nn.Conv2d(channels, channels, window, stride, window // 2, groups=channels), channels),
        (nn.ConvTranspose2d(channels, out_channels, 2, 2), out_channels),
        (nn.GroupNorm(1, channels), channels),
        (nn.MaxPool2d(3, stride, 1), channels),
        (nn.Hardswish(), channels),
    ]
    return rng.choices(choices, [5, 2, 3, 1, 1, 1, 2])[0]


@pytest.mark.parametrize("seed", range(6))
def test_random_networks_whose_layers_choose_their_layouts(tmp_path, seed):
    rng, layers = random.Random(seed), []
    shape = rng.randint(2, 3), rng.choice([3, 32, 64]), rng.randint(9, 30), rng.randint(9, 30)
    channels = shape[1]
    for _ in range(rng.randint(2, 5)):
        layer, channels = sample_layer(rng, channels)
        layers.append(layer)
    model = Model(lambda m, x, y: m.layers(x), layers=nn.Sequential(*layers))
    varying = dict.fromkeys(rng.choice([(), (), (0,), (0, 2, 3)]), torch.export.Dim.AUTO)
    settings = {"targets": [rng.choice(HOST_TARGETS)], "dynamic_shapes": (varying, None)}
    program = save_and_load(tmp_path, model, (torch.randn(shape), None), **settings)
    x = torch.randn([size + 4 * (dim in varying) for dim, size in enumerate(shape)])
    assert_meets_criterion(program(x, None), model, x, None)
