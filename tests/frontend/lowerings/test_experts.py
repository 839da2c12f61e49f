"""Grouped matmuls, and the other ops of a mixture of experts."""

import math

import pytest
import torch
from agreement import check
from saving import Model, save_and_load
from torch.testing import assert_close

import spotweld


def make_small_integers(*shape):
    """Returns small integers as bfloat16, whose products and sums are exact in any order."""
    return torch.randint(-2, 3, shape).bfloat16()


def make_offsets(lengths):
    return torch.tensor(lengths).cumsum(0).int()


def apply_grouped_matmul(x, ends, weights):
    return torch._grouped_mm(x, weights.mT, ends).relu()


@pytest.mark.parametrize(
    "lengths",
    [[1], [0, 1, 0, 0, 1, 0], [7, 0, 3, 2], [0, 0, 90], [49, 48, 47, 1, 200], [1] * 9],
    ids=str,
)
def test_runs_of_any_length(lengths):
    args = (
        make_small_integers(sum(lengths), 40),
        make_offsets(lengths),
        make_small_integers(len(lengths), 72, 40),
    )
    check(apply_grouped_matmul, *args, identical=True)


@pytest.mark.parametrize("rows", [2, 40])
def test_a_bad_index_of_a_picked_matrix_is_an_error(rows):
    x, ids, weights = torch.randn(3, rows, 64), torch.tensor([4, -5, 0]), torch.randn(5, 48, 64)
    compiled = check(lambda x, ids, weights: x @ weights[ids].mT, x, ids, weights)
    with pytest.raises(IndexError, match="index 1000000004 is out of bounds"):
        compiled(x, ids + torch.tensor([10**9, 0, 0]), weights)


def test_gradients():
    x, weights = (
        make_small_integers(40, 16).requires_grad_(),
        make_small_integers(3, 24, 16).requires_grad_(),
    )
    check(apply_grouped_matmul, x, make_offsets([8, 24, 8]), weights, library="_grouped_mm")


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    model = Model(
        lambda m, x, ends: apply_grouped_matmul(x, ends, m.weights),
        weights=make_small_integers(5, 24, 32),
    )
    args, shapes = (
        (make_small_integers(60, 32), make_offsets([12] * 5)),
        ({0: torch.export.Dim("rows")}, None),
    )
    return model, save_and_load(
        tmp_path_factory.mktemp("experts"), model, args, dynamic_shapes=shapes
    )


def test_one_saved_program_takes_any_runs(experts):
    model, program = experts
    for rows in (1, 2, 4, 5, 6, 11, 49, 60, 239, 241, 700):
        for skew in (0.05, 1, 100):
            shares = torch.distributions.Dirichlet(torch.full((5,), float(skew))).sample()
            ends = shares.multinomial(rows, True).bincount(minlength=5).cumsum(0).int()
            x = make_small_integers(rows, 32)
            assert program(x, ends).equal(model(x, ends))


def test_a_row_is_not_spoilt_by_its_neighbours(experts):
    (model, program), x, ends = (
        experts,
        make_small_integers(60, 32),
        make_offsets([5, 0, 20, 1, 34]),
    )
    x[5], x[59] = math.nan, math.inf
    assert_close(program(x, ends), model(x, ends), atol=0, rtol=0, equal_nan=True)


def test_offsets_that_end_early_or_late(experts):
    (model, program), x = experts, make_small_integers(60, 32)
    early, late = make_offsets([5, 0, 20, 1, 4]), make_offsets([5, 0, 70, 1, 2**30])
    assert program(x, early)[:30].equal(model(x, early)[:30]) and not program(x, early)[30:].any()
    assert program(x, late).equal(model(x, late))


@pytest.mark.parametrize(
    "lengths", [[-1, 9, 9, 9, 9], [60, -60, 60, -60, 60], [0, 0, 0, 0, -(2**31)]]
)
def test_offsets_that_fall_are_an_error(experts, lengths):
    with pytest.raises(RuntimeError, match="offsets of a grouped product must rise"):
        experts[1](make_small_integers(60, 32), make_offsets(lengths))


def test_other_forms_are_refused_by_name(tmp_path):
    model = Model(lambda m, x, ends: torch._grouped_mm(x, x.T, ends))
    with pytest.raises(spotweld.SaveError, match=r"_grouped_mm.*only runs of rows"):
        save_and_load(tmp_path, model, (make_small_integers(8, 32), make_offsets([16, 16])))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("bins", "minimum", "maximum"), [(128, 0, 127), (7, -0.3, 1.1), (1, -1, 1)]
)
def test_histc_puts_values_at_edges_where_eager_does(dtype, bins, minimum, maximum):
    edges = torch.linspace(minimum, maximum, bins + 1, dtype=dtype)
    neighbors = [edges.nextafter(edges + step) for step in (-1, 1)]
    unusual = torch.tensor([math.nan, math.inf, -math.inf, 1e30], dtype=dtype)
    x = torch.cat([edges, *neighbors, unusual, torch.arange(130), torch.randn(500)])
    check(lambda x: x.histc(bins, minimum, maximum), x, identical=True)
    check(
        lambda x: x.view(-1, 1).expand(-1, 3).histc(bins, minimum, maximum), x[:0], identical=True
    )


def test_histc_with_a_range_from_the_data_stays_with_the_library():
    check(lambda x: x.histc(5) * 2, torch.randn(40), library="histc")
