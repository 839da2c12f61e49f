"""Inference graphs with symbolic sizes, which are recorded without AOTAutograd."""

import pytest
import torch
from agreement import assert_agrees

from spotweld.frontend import compilation
from spotweld.frontend.backend import compile_graph_module


def views_and_integers(x, k):
    return x[1:, k:], x.t()[k], x.diagonal(1), x.shape[0] * k - 7, (k - 9) // 2, (k - 9) % x.size(1)


def update_of_a_slice(x, k):
    x[:, k : k + 1] = 3
    return x[:, : k + 1].sum(0)


@pytest.fixture
def without_autograd(monkeypatch):
    monkeypatch.setattr(compilation, "compile_ahead_of_time", lambda *_, **__: pytest.fail("AOT"))


@pytest.mark.usefixtures("without_autograd")
@pytest.mark.parametrize("function", [views_and_integers, update_of_a_slice])
def test_an_input_with_symbolic_strides_and_offset(function):
    compiled = torch.compile(function, backend="spotweld", dynamic=True, fullgraph=True)
    for rows, columns, offset, k in [(9, 17, 3, 4), (10, 19, 6, 5), (11, 21, 0, 3)]:
        x = torch.randn(400).as_strided((rows, columns), (columns + k, 1), offset)
        assert_agrees(compiled, function, [x, k])


@pytest.mark.usefixtures("without_autograd")
def test_parameters_and_buffers_beside_symbolic_sizes():
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6)).eval()
    compiled = torch.compile(model, backend="spotweld", fullgraph=True)
    with torch.no_grad():
        for x in (torch.randn(5, 4), torch.randn(9, 4)):
            torch._dynamo.mark_dynamic(x, 0)
            torch.testing.assert_close(compiled(x), model(x))


def test_sizes_stay_symbolic_if_an_outer_backend_copies_the_examples():
    def compile_with_copies(module, examples):
        copies = [example.clone() if torch.is_tensor(example) else example for example in examples]
        return compile_graph_module(module, copies)

    compiled = torch.compile(lambda x: x * 2, backend=compile_with_copies, dynamic=True)
    for x in (torch.randn(6, 5), torch.randn(8, 7)):
        torch.testing.assert_close(compiled(x), x * 2)


def test_the_graph_after_a_break_is_dynamic_at_once():
    def function(x):
        y = x * 2
        torch._dynamo.graph_break()
        return y + 1

    compiled, x = torch.compile(function, backend="spotweld"), torch.ones(5, 3)
    torch._dynamo.mark_dynamic(x, 0)
    compiled(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(torch.ones(9, 3)).equal(torch.full((9, 3), 3.0))
