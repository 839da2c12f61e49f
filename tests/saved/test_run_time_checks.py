"""Integers that come from data are checked, when saved and under torch.compile."""

import pytest
import torch
from guard_pages import copy_next_to_guard_page
from saving import Model, save_and_load
from torch.testing import assert_close

from spotweld.errors import CompilerError
from spotweld.frontend.capture import argument_checks
from spotweld.graph.builder import Builder
from spotweld.graph.dtypes import bool_, float32
from spotweld.graph.nodes import Reindex, Scatter
from spotweld.graph.verifier import verify
from spotweld.index.expr import make_symbol


@pytest.fixture(params=["saved", "compiled"])
def build(request, tmp_path):
    def build_function(function, *example):
        if request.param == "compiled":
            return torch.compile(function, backend="spotweld", fullgraph=True)
        return save_and_load(tmp_path, Model(lambda _, x, y: function(x, y)), example)

    return build_function


def make_rows():
    return copy_next_to_guard_page(torch.arange(24.0).view(6, 4), True)


def test_a_scalar_index_is_checked(build):
    run = build(
        lambda x, i: (x[i.sum().item()] * 2, x[i.sum().item()]), make_rows(), torch.tensor(3)
    )
    for index in (0, 5, -1, -6):
        rows = make_rows()
        assert_close(run(rows, torch.tensor(index)), (rows[index] * 2, rows[index]))
    for index in (6, -7, 10**12, -(2**63)):
        with pytest.raises(IndexError, match=f"index {index} is out of bounds .* size 6"):
            run(make_rows(), torch.tensor(index))


def test_a_write_at_a_scalar_index_is_checked(build):
    def clear_row(cache, index):
        cache[index.sum().item()].copy_(torch.zeros(4))
        return cache.sum()

    run, cache, expected = build(clear_row, make_rows(), torch.tensor(3)), make_rows(), make_rows()
    assert run(cache, torch.tensor(-2)) == clear_row(expected, torch.tensor(-2))
    with pytest.raises(IndexError, match="index 6"):
        run(cache, torch.tensor(6))
    assert cache.equal(expected)


def test_slices_at_bounds_from_data(build):
    def take_slices(x, bounds):
        start, end = bounds.tolist()
        return x[start:end] * 2, x[:, end::2] + 1, x[start:]

    run = build(take_slices, make_rows(), torch.tensor([1, 3]))
    for bounds in ([1, 3], [4, 2], [-2, 99], [-99, -1], [6, 0], [2**62, -(2**62)]):
        arguments = make_rows(), torch.tensor(bounds)
        assert_close(run(*arguments), take_slices(*arguments))


def test_narrow_at_a_start_from_data(build):
    run = build(lambda x, start: x.narrow(0, start.item(), 2) * 2, make_rows(), torch.tensor(1))
    assert_close(run(make_rows(), torch.tensor(4)), make_rows()[4:] * 2)
    with pytest.raises(RuntimeError):
        run(make_rows(), torch.tensor(5))


def scale_by_count(x, y):
    count = (x > 0).sum().item()
    torch._check(count == y.shape[0])
    return y * count


@pytest.mark.parametrize("function", [scale_by_count, lambda x, y: x[x > 0] + y])
def test_an_equality_on_a_size_from_data_is_checked(build, function):
    x, y = torch.tensor([1.0, -1, 2, -2]), torch.tensor([10.0, 20])
    run = build(function, x, y)
    assert_close(run(x, y), function(x, y))
    for mismatched in (x.abs(), -x.abs()):
        with pytest.raises(RuntimeError):
            run(mismatched, y)


def test_division_by_an_integer_from_data(build):
    def divide(x, divisor):
        value = divisor.item()
        torch._check(value >= 0)
        torch._check(value <= 100)
        return x * (12 // value)

    run = build(divide, torch.ones(3), torch.tensor(5))
    assert run(torch.ones(3), torch.tensor(5)).tolist() == [2, 2, 2]
    with pytest.raises(ZeroDivisionError):
        run(torch.ones(3), torch.tensor(0))


def test_a_loop_counter_that_the_body_bounds(build):
    def sum_rows(x, total):
        def add_row(index, total):
            torch._check(index >= 0)
            torch._check(index < 6)
            return index + 1, total + x.narrow(0, index, 1)[0]

        return torch.while_loop(lambda index, _: index < 6, add_row, (0, total))[1]

    run = build(sum_rows, make_rows(), torch.zeros(4))
    assert_close(run(make_rows(), torch.zeros(4)), make_rows().sum(0))


def test_saved_integer_arithmetic_does_not_wrap(tmp_path):
    model = Model(lambda _, x, y: (x + 1, y.item() * y.item()))
    program = save_and_load(tmp_path, model, (torch.ones(1), torch.tensor(3)))
    assert program(torch.ones(1), torch.tensor(-(2**31)))[1] == 2**62
    with pytest.raises(OverflowError):
        program(torch.ones(1), torch.tensor(2**32))


@pytest.mark.parametrize("is_write", [False, True])
def test_the_verifier_demands_a_proof_or_a_check(is_write):
    builder, index = Builder(), (make_symbol(0, 0, 8, 0, is_unguarded=True),)
    array, element = builder.input((8,), (1,), float32), builder.constant(1, float32)
    builder.scatter(array, element, index) if is_write else builder.reindex(array, (), index)
    verify(builder.finish([]))
    if is_write:
        operands = array, element, builder.constant(True, bool_)
        builder.add(Scatter(index), operands, (8,), float32)
    else:
        builder.add(Reindex(index), [array], (), float32)
    with pytest.raises(CompilerError, match="neither a proof nor a check"):
        verify(builder.finish([]))


def test_a_write_into_an_empty_dimension_raises():
    run = torch.compile(lambda x, i: x.index_put((i,), torch.tensor(1.0)), backend="spotweld")
    assert run(torch.ones(0), torch.zeros(0).long()).shape == (0,)
    with pytest.raises(IndexError):
        run(torch.ones(0), torch.zeros(2).long())


def test_padding_by_an_amount_from_data(build):
    def pad(x, amount):
        return torch.nn.functional.pad(x, (0, amount.sum().item()))

    run = build(pad, make_rows(), torch.tensor(1))
    for amount in map(torch.tensor, (0, 3, -2)):
        assert_close(run(make_rows(), amount), pad(make_rows(), amount))


MISMATCHES = {
    "index_put": lambda x, y: torch.zeros(9, 9).index_put((x.long(), y.long()), torch.tensor(1.0)),
    "index_put_by_mask": lambda x, y: torch.zeros(9).index_put((x.nonzero()[:, 0],), y),
    "index_reduce": lambda x, y: torch.zeros(9).index_reduce(0, x.long(), y, "amax"),
    "bincount": lambda x, y: x.long().bincount(y),
    "diagonal_scatter": lambda x, y: x.outer(x).diagonal_scatter(y),
}


@pytest.mark.parametrize("name", MISMATCHES)
def test_sizes_that_a_fake_kernel_does_not_compare(name, tmp_path):
    function, shapes = MISMATCHES[name], [[torch.export.Dim.AUTO]] * 2
    example = torch.arange(1.0, 6), torch.arange(5.0)
    program = save_and_load(
        tmp_path, Model(lambda _, x, y: function(x, y)), example, dynamic_shapes=shapes
    )
    assert_close(program(*example), function(*example))
    for sizes in (3, 5), (5, 3):
        with pytest.raises((RuntimeError, ValueError)):
            program(*(copy_next_to_guard_page(torch.ones(size), True) for size in sizes))


def test_an_op_with_no_argument_check_stays_in_bounds(tmp_path, monkeypatch):
    monkeypatch.setitem(argument_checks._CHECKS, "index_reduce", [])
    model = Model(lambda _, x, y: MISMATCHES["index_reduce"](x, y))
    shapes = [[torch.export.Dim.AUTO]] * 2
    program = save_and_load(tmp_path, model, (torch.ones(5), torch.ones(5)), dynamic_shapes=shapes)
    with pytest.raises(RuntimeError, match="needs 9 elements of a dimension of 3"):
        program(torch.ones(9), copy_next_to_guard_page(torch.ones(3), True))
