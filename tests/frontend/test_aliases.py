"""Results that share memory, where one of them was detached or reshaped in place."""

import pytest
import torch
from agreement import record_graphs
from torch.testing import assert_close

import spotweld


def return_detached_alias(x):
    view = (x * 2).t()
    return view.detach(), view, view[1:], view[1:].data


def return_alias_of_conjugate(x):
    view = torch.complex(x, x * 2).conj().t()
    return view, view.detach()


def return_alias_of_chunk(x):
    view = (x * 2).chunk(2)[1]
    return view.detach(), view


def detached_before_a_write(x):
    base = x.detach() * 2
    return base.detach(), base.detach().t().t(), base.view(-1, 2).mul_(x[0, 0])


def transposed_in_place(x):
    base = x * 2
    before = base[1:]
    base.t_()
    return base, before, base[1:], base.t()


def parts_of_one_transposed_in_place(x):
    base = torch.complex(x, x * 2).t_()
    return base, base.conj()[1:], base.real, base.imag


def written_after_detaching(x):
    base = x * 2
    return base, base.t().detach().mul_(x)[1:]


def written_through_data(x):
    alias = (x * 2).t().data
    return alias.add_(x), alias[1:]


def written_after_transposing(x):
    base = (x * 2).t_()
    view = base[:, ::2]
    base.mul_(x.detach())
    return view, base.data


def compute_outcome(function):
    torch.manual_seed(0)
    x = torch.randn(4, 4, requires_grad=True)
    results = function(x)
    loss = sum((result.abs() * torch.rand(result.shape)).sum() for result in results)
    return results, [result.requires_grad for result in results], torch.autograd.grad(loss, x)


@pytest.mark.parametrize(
    "function",
    [
        return_detached_alias,
        return_alias_of_conjugate,
        return_alias_of_chunk,
        detached_before_a_write,
        transposed_in_place,
        parts_of_one_transposed_in_place,
    ],
)
def test_views_are_remade_from_their_own_bases(function, tmp_path, monkeypatch):
    monkeypatch.setenv("SPOTWELD_CACHE_DIR", str(tmp_path))
    with record_graphs() as graphs:
        for _ in ("compiled", "from the cache"):
            torch.compiler.reset()
            assert_close(
                compute_outcome(torch.compile(function, backend="spotweld")),
                compute_outcome(function),
            )
    assert graphs


@pytest.mark.parametrize(
    "function", [written_after_detaching, written_through_data, written_after_transposing]
)
def test_the_gradient_of_a_write_to_an_alias(function):
    assert_close(
        compute_outcome(torch.compile(function, backend="spotweld")), compute_outcome(function)
    )


def detached_result(x):
    y = x * 2
    return y, y.detach()


def views_of_a_detached_result(x):
    y = x * 2
    alias = y.detach()
    return alias[1:], alias.t(), y, y.t()


def detached_result_and_its_view(x):
    y = x * 2
    alias = y.t().detach()
    return y, alias, alias[0], y.data


def detached_input(x):
    return x.detach(), x.data, x[1:], x.detach().t()


def reshaped_data(x):
    return x.data.t_(), x + 1


def observe_histories(run, index):
    """Give the result at `index` a history, and return what that does to every alias."""
    x, weight = torch.ones(3, 3), torch.full((), 2.0, requires_grad=True)
    tensors = [*run(x), x]
    versions = [tensor._version for tensor in tensors]
    tensors[index].mul_(weight)
    loss = sum((tensor * scale).sum() for scale, tensor in enumerate(tensors, 1))
    return (
        tensors,
        [(tensor.requires_grad, *tensor.stride()) for tensor in tensors],
        [tensor._version - version for tensor, version in zip(tensors, versions, strict=True)],
        torch.autograd.grad(loss, weight),
    )


@pytest.mark.parametrize("is_traced", [False, True], ids=["compile", "trace"])
@pytest.mark.parametrize(
    "function",
    [
        detached_result,
        views_of_a_detached_result,
        detached_result_and_its_view,
        detached_input,
        reshaped_data,
    ],
)
def test_detached_alias_has_its_own_history(function, is_traced):
    x = torch.ones(3, 3)
    run = spotweld.trace(function, x) if is_traced else torch.compile(function, backend="spotweld")
    for index in range(len(function(x)) + 1):
        assert_close(observe_histories(run, index), observe_histories(function, index))


def test_traced_function_detaches_a_parameter():
    parameter = torch.nn.Parameter(torch.ones(2, 3))
    run = spotweld.trace(lambda p: (p.detach(), p.data, p.detach()[0]), parameter)
    for is_recording in (False, True):
        with torch.set_grad_enabled(is_recording):
            assert [result.requires_grad for result in run(parameter)] == [False] * 3


def test_returned_data_of_an_input_keeps_the_history_of_a_write():
    def function(x, weight):
        return x.data.mul_(weight)

    gradients = []
    for run in (torch.compile(function, backend="spotweld"), function):
        weight = torch.ones(3, requires_grad=True)
        gradients += torch.autograd.grad(run(torch.arange(3.0), weight).sum(), weight)
    assert_close(*gradients)


def test_returning_a_modified_input_leaves_the_other_results_alone():
    def function(hidden, state):
        hidden.mul_(2)
        return state + 7, state.mul_(2).contiguous()

    outcomes = []
    for run in (torch.compile(function, backend="spotweld"), function):
        hidden, state = torch.ones(3, requires_grad=True) * 2, torch.arange(3.0)
        outcomes.append((*run(hidden, state), hidden, state))
        assert outcomes[-1][1] is state
    assert_close(*outcomes)
