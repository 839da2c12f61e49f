"""Views, copies and indexing, with their gradients, strides and aliasing."""

import pytest
import torch
import torch.nn.functional as F
from agreement import check

ROWS = torch.tensor([3, 0, 3, 1])
GRID = torch.tensor([[[0, 2, 1], [3, 3, 0]]])

VIEWS = {
    "slices": lambda x: (x[1:, ::2, -4:-1], x[-1], x[:, 7:], x[..., -99:99]),
    "permutes": lambda x: (x.permute(2, 0, 1), x.mT, x[0].t(), x.movedim(0, -1) * 2),
    "reshapes": lambda x: (x.reshape(-1, 3), x.mT.reshape(10, -1), x[None, :, None].squeeze()),
    "of_a_result": lambda x: ((y := x.sin()).mT[1], y[2:], y, y.clone()),
    "expand": lambda x: (x[:, :1].expand(2, 4, 3, 6), x[:1].expand(4, 5, 6) + 1),
    "splits": lambda x: (x.chunk(2, 1), x.cos().split([1, 3, 2], -1), (x + 1).unbind()[2]),
    "diagonals": lambda x: (x.diagonal(1, 0, 2), x.diagonal(-2) * 2, x.diag_embed(1)),
    "unfold": lambda x: (x.unfold(1, 3, 1) * 2, x.unfold(2, 2, 3)),
    "as_strided": lambda x: (x * 2).as_strided((3, 7), (11, 2), 5) + 1,
}
COPIES = {
    "cat": lambda x: (torch.cat((x, x[:, :2].exp()), 1), torch.stack((x, -x), -1)),
    "constant_pad": lambda x: (F.pad(x, (1, 2, -1, 3), value=4), F.pad(x, (-1, -2))),
    "reflect": lambda x: (F.pad(x, (2, 5, 4, 1), "reflect"), F.pad(x, (-1, 2), "reflect")),
    "replicate": lambda x: F.pad(x, (7, 0, 1, 3), "replicate"),
    "circular": lambda x: F.pad(x, (2, 1), "circular"),
    "flip_roll": lambda x: (x.flip(0, -1), x.roll((1, -8), (1, 2)), x.roll(7), x.rot90()),
    "repeat": lambda x: (x.repeat(2, 1, 2, 3), x.repeat_interleave(2, 1)),
    "triangles": lambda x: (x.tril(), x.triu(2), x.tril(-9)),
    "scatters": lambda x: (
        x.slice_scatter(x[:, :2] * 2, 1, 1, 5, 2),
        x.select_scatter(x[0], 0, -1),
    ),
    "shuffle": lambda x: F.pixel_shuffle(x, 2),
    "patches": lambda x: F.fold(F.unfold(x[None], 2, padding=1), (5, 6), 2, padding=1),
}
INDEXING = {
    "index": lambda x: (x[ROWS], x[:, ROWS - 4], x[ROWS, :, ROWS], x[:, ROWS[:, None], ROWS]),
    "index_select": lambda x: (x.index_select(2, ROWS), x.take(ROWS * 9 - 5)),
    "gather": lambda x: x.gather(1, GRID),
    "embedding": lambda x: F.embedding(GRID, x[0], padding_idx=2, scale_grad_by_freq=True),
    "index_put": lambda x: x.index_put((ROWS,), x[0].cos(), accumulate=True),
    "index_add": lambda x: x.index_add(1, ROWS, x[:, :4], alpha=2),
    "index_copy": lambda x: (x.index_copy(0, ROWS[1:], x[:3] * 2), x.index_fill(2, ROWS - 2, 5)),
    "scatter": lambda x: (x.scatter_add(2, GRID, x[:1, :2, :3]), x.scatter(1, GRID, 2.0)),
    "scatter_max": lambda x: x.scatter_reduce(2, GRID, x[:1, :2, :3] + 1, "amax"),
    "scatter_mean": lambda x: x.scatter_reduce(2, GRID, x[:1, :2, :3], "mean", include_self=False),
    "bucketize": lambda x: torch.bucketize(x, torch.linspace(-1, 1, 6), right=True),
}
CASES = VIEWS | COPIES | INDEXING


@pytest.mark.parametrize("name", CASES)
def test_with_gradient(name):
    check(CASES[name], torch.randn(4, 5, 6, requires_grad=True))


@pytest.mark.parametrize("name", CASES)
def test_on_a_permuted_input(name):
    check(CASES[name], torch.randn(6, 4, 5, dtype=torch.float64).permute(1, 2, 0))


def test_assignments_to_parts_of_a_result():
    def function(x, rows):
        y = x * 2
        y[1:, ::2] = x[:-1, ::2].sin()
        y[0, 1] += 3
        y.t()[2:4].mul_(x[:, 0])
        y[rows] = 0.5
        y[y > 1] = -1
        return y

    check(function, torch.randn(6, 7, requires_grad=True), torch.tensor([4, 2]))


def test_masked_scatter():
    x = torch.randn(5, 7)
    check(lambda x, source: x.masked_scatter(x > 0, source), x, torch.arange(35.0))


def test_a_transposed_weight_is_not_copied():
    def function(x, weight):
        return F.linear(x.relu(), weight)

    compiled = check(function, x := torch.randn(3, 8), weight := torch.randn(5, 8))
    with torch.profiler.profile() as profile:
        compiled(x, weight)
    assert not {"aten::clone", "aten::copy_"} & {event.name for event in profile.events()}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i],
        lambda x, i: x[:, i].sum(),
        lambda x, i: x.index_select(0, i),
        lambda x, i: x.index_select(1, i),
        lambda x, i: x.gather(0, i[None]),
        lambda x, i: x.take(i * 9),
        lambda x, i: x.index_put((i,), x[0]),
        lambda x, i: x.index_add(0, i, x[:1]),
        lambda x, i: x[0].index_add(0, i, x[0, :1]),
        lambda x, i: x.index_copy(0, i, x[:1]),
        lambda x, i: x.index_fill(0, i, 1),
        lambda x, i: x.scatter(0, i[None], x),
        lambda x, i: x.scatter_add(0, i[None], x),
        lambda x, i: F.embedding(i, x),
        lambda x, i: F.cross_entropy(x[:1], i),
    ],
)
def test_a_bad_index_raises_eagers_exception(function):
    x = torch.randn(3, 4)
    compiled = check(function, x, torch.tensor([1]))
    for bad in (4, -5, 2**40):
        with pytest.raises((IndexError, RuntimeError)) as eager:
            function(x, torch.tensor([bad]))
        with pytest.raises(eager.type):
            compiled(x, torch.tensor([bad]))
    torch.testing.assert_close(compiled(x, torch.tensor([0])), function(x, torch.tensor([0])))


@pytest.mark.parametrize("shape", [(5,), (4, 1), (1, 4, 5), (1, 1, 5)], ids=str)
@pytest.mark.parametrize("accumulate", [False, True])
def test_one_slice_written_wherever_a_mask_holds(shape, accumulate):
    x, mask = torch.randn(6, 3, 4, 5, requires_grad=True), torch.rand(6, 3) < 0.5
    check(lambda x, mask, v: x.index_put((mask,), v, accumulate), x, mask, torch.randn(shape))
