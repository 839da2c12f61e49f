"""What can be saved, and that it then gives eager's results."""

import collections
import dataclasses
import os
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from agreement import assert_meets_criterion
from saving import NATIVE_TARGET, Model, save, save_and_load
from torch import nn
from torch._higher_order_ops import while_loop
from torch.export import Dim
from torch.testing import assert_close

import spotweld
from spotweld.command import main

ROWS = {"dynamic_shapes": [{0: Dim("rows")}] * 2}
AUTO = {"dynamic_shapes": [{0: Dim.AUTO}] * 2}
Pair = collections.namedtuple("Pair", "first second")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="test_saving.Pair")


@dataclasses.dataclass
class Point:
    x: torch.Tensor
    y: torch.Tensor


torch.export.register_dataclass(Point, serialized_type_name="test_saving.Point")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def make_row_inputs(count, width=4):
    return torch.randn(count, width), torch.randn(count)


def save_and_check(directory, model, calls, **settings):
    program = save_and_load(directory, model.eval(), calls[0], **settings)
    for args in calls:
        copies = [arg.clone() if torch.is_tensor(arg) else arg for arg in args]
        assert_close(
            (program(*copies), copies), (model(*args), list(args)), rtol=1.3e-5, atol=1.5e-5
        )
    return program


def test_one_file_serves_every_size(tmp_path):
    def function(model, x, y):
        return model.layer(x).softmax(1) * y[:, None] / x.shape[0] ** 0.5

    model = Model(function, layer=nn.Linear(300, 290))
    save_and_check(
        tmp_path, model, [make_row_inputs(count, 300) for count in (5, 1, 2, 700)], **ROWS
    )


def test_an_empty_batch(tmp_path):
    model = Model(lambda m, x, y: (m.layer(x), y.sum()), layer=nn.Linear(4, 30))
    save_and_check(tmp_path, model, [make_row_inputs(5), make_row_inputs(0)], **ROWS)


def test_a_size_that_tracing_took_to_be_at_least_two_is_checked(tmp_path):
    save_and_check(
        tmp_path,
        Model(lambda m, x, y: x[:2].sum(0) + y[0]),
        [make_row_inputs(5), make_row_inputs(1)],
        **ROWS,
    )
    program = save_and_check(
        tmp_path, Model(lambda m, x, y: x[1]), [make_row_inputs(5), make_row_inputs(2)], **ROWS
    )
    with pytest.raises(ValueError, match=r"x.shape\[0\] is 1, but must be from 2"):
        program(*make_row_inputs(1))


def test_sizes_that_are_derived_or_assumed(tmp_path):
    half = Dim("half")
    model = Model(lambda m, x, y: x.view(-1, 2).sum(1) + y)
    calls = [(torch.randn(2 * count), torch.randn(count)) for count in (3, 2, 9)]
    program = save_and_check(tmp_path, model, calls, dynamic_shapes=[{0: 2 * half}, {0: half}])
    with pytest.raises(ValueError, match=r"must satisfy .*y.shape\[0\]"):
        program(torch.randn(8), torch.randn(3))


def test_a_branch_on_a_size_is_kept_through_a_pt2_file(tmp_path, capsys):
    model = Model(lambda m, x, y: x + 1 if x.shape[0] % 3 == 0 else x - 1)
    torch.export.save(torch.export.export(model, make_row_inputs(6), **AUTO), tmp_path / "net.pt2")
    main(["build", str(tmp_path / "net.pt2"), "--targets", NATIVE_TARGET])
    program = spotweld.load(tmp_path / "net.spotweld")
    assert program(torch.zeros(9, 4), torch.zeros(2)).equal(torch.ones(9, 4))
    with pytest.raises(ValueError, match=r"must satisfy \(x.shape\[0\] % 3\) == 0"):
        program(*make_row_inputs(7))
    main(["info", str(tmp_path / "net.spotweld")])
    printed = capsys.readouterr().out
    assert "x: float32[x.shape[0], 4]" in printed and f"runs {NATIVE_TARGET}" in printed


def test_nested_and_keyword_arguments_and_results(tmp_path):
    class Nested(nn.Module):
        def forward(self, points, count, *, scale, mode):
            point, table = points
            total = (point.x + point.y + table["z"]) * scale
            return {"sum": total, 3: [Pair(total, None), "text"], "count": (count + 1, count > 4)}

    def make_arguments(count):
        ones = torch.ones(2)
        return ([Point(ones, 2 * ones), {"z": 3 * ones}], count), {
            "scale": 2 * ones,
            "mode": "plain",
        }

    dynamic = {"points": [[None, None], {"z": None}], "count": Dim.DYNAMIC}
    dynamic |= {"scale": None, "mode": None}
    program = save_and_load(tmp_path, Nested(), *make_arguments(3), dynamic_shapes=dynamic)
    (points, count), keywords = make_arguments(7)
    result = program(count=count, points=points, **keywords)
    assert result["sum"].tolist() == result[3][0].first.tolist() == [12, 12]
    assert (result[3][0].second, result[3][1], result["count"]) == (None, "text", (8, True))
    assert result["sum"].data_ptr() != result[3][0].first.data_ptr()
    with pytest.raises(ValueError, match="mode was saved as the constant 'plain'"):
        program(points, 1, keywords["scale"], "other")
    with pytest.raises(TypeError, match=r"points\[1\] has the keys \['w'\], but must have \['z'\]"):
        program([points[0], {"w": 1}], 1, **keywords)


@pytest.mark.parametrize("is_functional", [False, True])
def test_modified_inputs_and_buffers(is_functional, tmp_path):
    def function(model, x, indices):
        model.calls.add_(1)
        return model.cache.index_copy_(0, indices, x.mul_(2)).sum(0) * model.calls

    def make_arguments(*indices):
        return torch.randn(len(indices), 4), torch.tensor(indices)

    model = Model(function, cache=torch.zeros(50_000, 4), calls=torch.tensor(3))
    exported = torch.export.export(model, make_arguments(0, 1), **ROWS)
    path = tmp_path / "model.spotweld"
    exported = exported.run_decompositions({}) if is_functional else exported
    spotweld.save(exported, path, targets=[NATIVE_TARGET])
    program, second_program = spotweld.load(path), spotweld.load(path)
    for x, indices in (make_arguments(4, 2, 9), make_arguments(2), make_arguments(7, 8)):
        x_copy = x.clone()
        assert_close((program(x_copy, indices), x_copy), (model(x, indices), x))
    assert_close(torch.from_numpy(program.buffers["cache"]), model.cache)
    assert second_program.buffers["calls"] == 3 and path.stat().st_size < 100_000


def test_control_flow(tmp_path):
    def function(model, x, y):
        def step(count, x):
            x = torch.cond(count % 2 == 0, lambda x: x @ model.weight, lambda x: x.cos(), (x,))
            return count + 1, x.tanh()

        return while_loop(lambda count, x: count < y.sum(), step, (torch.tensor(0), x))

    calls = [
        (torch.randn(count, 4), torch.full((count,), fill))
        for count, fill in [(3, 1), (7, 2), (2, 0)]
    ]
    save_and_check(tmp_path, Model(function, weight=torch.randn(4, 4) / 2), calls, **ROWS)


def test_arithmetic_on_numbers_from_data_is_pythons(tmp_path):
    def function(model, x, y):
        real, integer = x[0].item(), y[0].item()
        torch._check(integer >= 0)
        return x * 2, real % 0.1, real % -0.3, integer**3

    pairs = [(1.0, 3), (-7.25, 2_000_001), (1e17, 0)]
    calls = [(torch.tensor([real], dtype=torch.float64), torch.tensor([n])) for real, n in pairs]
    program = save_and_load(tmp_path, Model(function), calls[0])
    for call in calls:
        assert program(*call)[1:] == function(None, *call)[1:]


def test_a_size_that_comes_from_data(tmp_path):
    def function(model, x, y):
        count = y[0].item()
        torch._check(count >= 0)
        torch._check(count <= 4)
        return x[:, :count] * 2, count

    calls = [(torch.randn(3, 4), torch.tensor([count])) for count in (2, 0, 4)]
    with pytest.raises(RuntimeError, match="<= 4"):
        save_and_check(tmp_path, Model(function), calls)(torch.randn(3, 4), torch.tensor([5]))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.ConvTranspose2d(6, 8, 4, 2, 1), (2, 6, 5, 7)),
        (nn.ConvTranspose2d(6, 8, 3, 2, 1, 1, groups=2), (2, 6, 5, 7)),
        (nn.ConvTranspose1d(6, 1, 2, 5, 0, 3), (2, 6, 9)),
        (nn.ConvTranspose1d(6, 4, 3, 1, 1, dilation=2), (2, 6, 9)),
        (nn.LSTM(4, 5, bidirectional=True), (3, 2, 4)),
        (nn.TransformerEncoderLayer(16, 2, 32), (5, 2, 16)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_layer_that_torch_compile_leaves_to_the_library(layer, shape, tmp_path):
    save_and_check(
        tmp_path, Model(lambda m, x, y: m.layer(x), layer=layer), [(torch.randn(shape), None)]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int8])
def test_sorting(dtype, tmp_path):
    def function(model, x, y):
        ordered = x.sort(dim=0, stable=True), x.sort(descending=True, stable=True)
        return *map(tuple, ordered), x.topk(3)[0], y.topk(5, largest=False)[0], y.topk(4)[0]

    special = torch.tensor([0.0, -0.0, 1, -1, 2.5, torch.nan, torch.inf, -torch.inf])
    values = special if dtype.is_floating_point else torch.tensor([-128, 127, 0, 3])
    args = [values[torch.randint(len(values), shape)].to(dtype) for shape in [(7, 30), (5000,)]]
    program = save_and_load(tmp_path, Model(function), tuple(args))
    assert_close(program(*args), function(None, *args), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("has_end", [False, True])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_of_embeddings(mode, has_end, tmp_path):
    def function(model, ids, offsets):
        return model.bags(ids, offsets, ids.float() if mode == "sum" else None)

    bags = nn.EmbeddingBag(9, 20, mode=mode, padding_idx=3, include_last_offset=has_end)
    starts = [([1, 3, 8, 8, 3, 0], [0, 2, 2, 4, 5]), ([5, 2], [0, 2]), ([*range(9)] * 99, [0, 7])]
    calls = [(torch.tensor(ids), torch.tensor(at + [len(ids)] * has_end)) for ids, at in starts]
    program = save_and_check(tmp_path, Model(function, bags=bags), calls, **AUTO)
    for offsets in [1, 2, 3], [0, 2, 1, 3], [0, 1, 4]:
        with pytest.raises(RuntimeError, match="offsets must rise"):
            program(torch.tensor([1, 2, 4]), torch.tensor(offsets))
    with pytest.raises(RuntimeError, match="index 9"):  # The type is eager's.
        program(torch.tensor([1, 9, 4]), torch.tensor([0, 1, 3]))


def test_the_maximum_of_a_bag_keeps_only_a_first_nan(tmp_path):
    model = Model(lambda m, x, y: F.embedding_bag(x, y, mode="max", padding_idx=3))
    ids = torch.tensor([[0, 1], [1, 0], [3, 0], [2, 0]])
    args = ids, torch.tensor([[torch.nan], [2], [-torch.inf], [5]])
    assert_close(save_and_load(tmp_path, model, args)(*args), model(*args), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_a_product_of_integers(dtype, tmp_path):
    args = tuple(torch.randint(100, shape, dtype=dtype) for shape in ((20, 30), (30, 40)))
    program = save_and_load(tmp_path, Model(lambda _, x, y: x @ y), args)
    assert_close(program(*args), torch.mm(*args))


def test_a_bilinear_layer(tmp_path):
    model = Model(lambda m, x, y: m.layer(x, y), layer=nn.Bilinear(5, 19, 3))
    save_and_check(
        tmp_path, model, [(torch.randn(n, 5), torch.randn(n, 19)) for n in (4, 1, 30)], **ROWS
    )


def test_weights_are_stored_once_and_as_they_are_used(tmp_path):
    def function(model, ids, y):
        logits = model.head(model.table(ids))
        return F.linear(logits, model.small.float()) @ torch.linalg.inv(model.square)

    table, head = nn.Embedding(4096, 64), nn.Linear(64, 4096, bias=False)
    head.weight, small = table.weight, torch.randint(-1, 2, (256, 4096), dtype=torch.int8)
    parts = {"small": small, "square": torch.eye(256) * 64, "unused": torch.randn(1 << 20)}
    model, args = Model(function, table=table, head=head, **parts), (torch.tensor([1, 9]), None)
    path = save(tmp_path, model, args)
    assert_meets_criterion(spotweld.load(path)(*args), model, *args)
    assert path.stat().st_size < (2 << 20) + 4 * 256 * 256 + 100_000


def test_bfloat16_and_other_layouts(tmp_path):
    image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    model = Model(lambda m, x, y: (x.permute(0, 2, 3, 1).view(-1, 3).bfloat16(), y.mul_(2)))
    calls = [(tensor, torch.randn(3).bfloat16()) for tensor in (image, image.contiguous())]
    program = save_and_check(tmp_path, model, calls[:1])
    assert program(*calls[1])[0].equal(program(*calls[0])[0])
    program = save_and_load(tmp_path, Model(lambda m, x, y: x.bfloat16()), (image, None))
    assert np.array_equal(program(image.numpy(), None), image.bfloat16().float())


def test_every_op_that_needs_the_library_is_named(tmp_path):
    class Noisy(nn.Module):
        def forward(self, x, y):
            noise = torch.rand_like(x)
            return torch.cond(y.sum() > 0, lambda x: x.matrix_exp(), lambda x: -x, (noise,))

    (tmp_path / "model.spotweld").write_bytes(b"old")
    with pytest.raises(spotweld.SaveError) as caught:
        save(tmp_path, Noisy(), make_row_inputs(4))
    line = Noisy.forward.__code__.co_firstlineno + 1
    assert "rand_like" in str(caught.value) and "matrix_exp" in str(caught.value)
    assert f"{__file__}:{line}" in str(caught.value)
    assert (tmp_path / "model.spotweld").read_bytes() == b"old"


def test_a_failure_to_write_leaves_the_old_file(tmp_path):
    before = save(tmp_path, Model(lambda m, x, y: x + 1), make_row_inputs(2)).read_bytes()
    with mock.patch.object(os, "fsync", side_effect=OSError("full")), pytest.raises(OSError):
        save(tmp_path, Model(lambda m, x, y: x + 2), make_row_inputs(2))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_bad_requests(tmp_path, capsys):
    with pytest.raises(TypeError, match="not a Linear"):
        spotweld.save(nn.Linear(2, 2), tmp_path / "model.spotweld")
    with pytest.raises(ValueError, match="avx3"):
        save(tmp_path, Model(lambda m, x, y: x), make_row_inputs(2), targets=["avx3"])
    with pytest.raises(spotweld.SaveError, match=r"x has dtype torch\.float8_e5m2"):
        save(tmp_path, Model(lambda m, x, y: x.float()), (torch.ones(2).to(torch.float8_e5m2), 1))
    (tmp_path / "notes.pt2").write_text("notes")
    for command in ("build", "info"):
        with pytest.raises(SystemExit):
            main([command, str(tmp_path / "notes.pt2")])
        assert "notes.pt2" in capsys.readouterr().err


def test_autocast_around_saving_does_not_narrow_what_is_folded(tmp_path):
    model = Model(lambda m, x, y: x + y + m.w @ m.w, w=torch.tensor([[1001.0, 1], [1, 1]]))
    args = torch.zeros(2, 2), torch.zeros(2)
    exported = torch.export.export(model, args)
    with torch.autocast("cpu"):
        spotweld.save(exported, tmp_path / "model", targets=[NATIVE_TARGET])
    result = spotweld.load(tmp_path / "model")(*args)
    assert result.tolist() == [[1002002, 1002], [1002, 2]]
