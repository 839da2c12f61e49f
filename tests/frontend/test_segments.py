"""Graphs that are split: gradients observed at results, and backward code that has state."""

import pytest
import torch
import torch.nn.functional as F
from agreement import record_graphs
from torch.autograd import grad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


def assert_same_outcome(script, **settings):
    """Run `script` with a function that compiles and with one that does not."""
    outcomes = []
    settings = {"backend": "spotweld", "fullgraph": True, **settings}
    for compile in (lambda function: torch.compile(function, **settings), lambda f: f):
        torch.manual_seed(0)
        outcomes.append((script(compile), torch.rand(1)))
    assert_close(*outcomes)


def create_leaves(row_count=3):
    return torch.randn(row_count, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)


def chain(x, weight):
    first = (x @ weight).tanh()
    second = F.dropout(first @ weight, 0.25) + x
    return first, second, (first * second).sum()


def views(x, weight):
    base = x @ weight
    rows = base.view(-1, 2)
    left, right = rows.chunk(2, 1)
    return base, rows, left, (left * right).sum() + base.sin().sum()


def written_in_place(x, weight):
    hidden = x @ weight
    hidden += x
    hidden[0] = hidden[1] * 2
    F.relu(hidden, inplace=True)
    return hidden.contiguous(), hidden.square().sum()


def written_through_a_view(x, weight):
    base = x @ weight
    view, scale = base.t().t(), x.sin()
    view[1:].add_(scale[1:] * 2)
    return view, base, scale, (view @ weight).sum()


def returned_twice(x, weight):
    view = x.view_as(x)
    return view, view.contiguous(), (view @ weight).sum()


def under_modes(x, weight):
    with torch.autocast("cpu"), sdpa_kernel(SDPBackend.MATH):
        hidden = x @ weight
        with torch.no_grad():
            scale = hidden.abs().max()
        projected = hidden @ weight.detach()
    return hidden, projected, (projected.float() @ weight.detach() * scale).sum()


def into_transform(x, weight):
    hidden = x @ weight
    slopes = torch.vmap(torch.func.grad(lambda row: row.sin().square().sum()))(hidden)
    return hidden, slopes.sum()


def through_checkpoint(x, weight):
    hidden = checkpoint(lambda x: (x @ weight).sin(), x, use_reentrant=False)
    return hidden, checkpoint(lambda x: (x @ weight).cos(), hidden, use_reentrant=False).sum()


def inside_checkpoint(x, weight):
    def block(x):
        hidden = (x @ weight).sin()
        return hidden, hidden.square()

    hidden, squares = checkpoint(block, x, use_reentrant=False)
    return hidden, squares.sum()


def inside_lstm_cell(x, weight):
    weights = weight.repeat(4, 1)
    hidden, cell = torch.lstm_cell(x, (x, x), weights, weights)
    return cell, hidden.sum()


def with_sizes(x, weight):
    doubled = torch.cat([x, x]) @ weight
    count = doubled.size(0)
    hidden = doubled.sin()
    return hidden, (hidden.view(2, count // 2, 4) * x).sum() / count


def observe_gradients(run, row_count=3):
    """Clip the gradient of the first result, and retain those of all."""
    leaves = create_leaves(row_count)
    *results, loss = run(*leaves)
    partials = grad(loss, results, retain_graph=True)
    results[0].register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    for result in results:
        result.retain_grad()
    loss.backward()
    return results, partials, [tensor.grad for tensor in (*results, *leaves)]


@pytest.mark.parametrize(
    "function",
    [
        chain,
        views,
        written_in_place,
        written_through_a_view,
        returned_twice,
        under_modes,
        into_transform,
        through_checkpoint,
        inside_checkpoint,
        inside_lstm_cell,
    ],
)
def test_gradient_at_a_result_includes_the_other_results(function):
    assert_same_outcome(lambda compile: observe_gradients(compile(function)))


def test_segments_with_dynamic_sizes_are_compiled_once_and_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("SPOTWELD_CACHE_DIR", str(tmp_path))

    def run_script(compile):
        run = compile(with_sizes)
        return [observe_gradients(run, row_count) for row_count in (3, 5)]

    with record_graphs() as graphs:
        for _ in ("compiled", "from the cache"):
            torch.compiler.reset()
            assert_same_outcome(run_script, dynamic=True)
    assert len(graphs) == 4


def test_float_that_varies_is_used_in_two_segments():
    def function(x, weight, scale):
        hidden = (x @ weight) * scale
        return hidden, (hidden.sin() * (scale + 1)).sum()

    def run_script(compile):
        run = compile(function)
        return [observe_gradients(lambda x, w, s=s: run(x, w, s)) for s in (0.3, 0.7)]

    assert_same_outcome(run_script, dynamic=True)


def test_size_that_depends_on_data_crosses_segments():
    def function(x, weight):
        selected = (x @ weight)[x > 0]
        return selected, selected.sin().sum()

    assert_same_outcome(lambda compile: observe_gradients(compile(function)))


def test_gradient_penalty_at_a_result():
    def run_script(compile):
        leaves = create_leaves()
        first, _, loss = compile(chain)(*leaves)
        (slope,) = grad(loss, first, create_graph=True)
        return slope, grad(slope.square().sum(), leaves)

    assert_same_outcome(run_script)


MODIFICATIONS = {
    "in place": lambda hidden, weight: hidden.add_(weight[0]).sin(),
    "through a view": lambda hidden, weight: hidden[1:].add_(weight[0]).sin(),
    "through data": lambda hidden, weight: hidden * 3 + hidden.data.mul_(2) * weight[0],
}


@pytest.mark.parametrize("name", MODIFICATIONS)
def test_gradient_at_an_input_that_the_graph_modified(name):
    def run_script(compile):
        x, weight = create_leaves()
        hidden = x * 2
        loss = compile(MODIFICATIONS[name])(hidden, weight).sum()
        return grad(loss, (hidden, weight))

    assert_same_outcome(run_script)


def test_hooks_inside_and_outside_the_function_run_in_order():
    def function(x, weight):
        hidden = x @ weight
        loss = hidden.sin().sum()
        hidden.register_hook(lambda gradient: gradient + 1)
        return hidden, loss + hidden.sum()

    assert_same_outcome(lambda compile: observe_gradients(compile(function)), fullgraph=False)


def test_equal_segments_share_their_programs():
    def function(x, weight):
        states = [x]
        for _ in range(6):
            states.append((states[-1] @ weight).tanh())
        return *states[1:], states[-1].sum()

    with record_graphs() as graphs:
        assert_same_outcome(lambda compile: observe_gradients(compile(function)))
    assert len(graphs) == 6


def test_result_that_feeds_no_differentiable_result_does_not_split_the_graph():
    def function(x, weight):
        logits = x @ weight
        return logits, logits[:, 1:].softmax(1).argmax(1), logits.detach().sum(), x.sin()

    with record_graphs() as graphs:
        torch.compile(function, backend="spotweld")(*create_leaves())
    assert len(graphs) == 2


class UpdateInBothPasses(torch.autograd.Function):
    @staticmethod
    def forward(context, x, state):
        context.state = state.mul_(2)
        return x * 5

    @staticmethod
    def backward(context, gradient):
        context.state.sub_(7)
        return gradient * context.state, None


class UpdateThroughData(torch.autograd.Function):
    @staticmethod
    def forward(context, x, state):
        context.save_for_backward(state)
        return x * state

    @staticmethod
    def backward(context, gradient):
        (state,) = context.saved_tensors
        state.data[1:] += gradient.sum(0)[1:]
        return gradient * state, None


class ReadInBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x, state):
        context.state = state
        return x * 5

    @staticmethod
    def backward(context, gradient):
        return gradient * context.state, None


def update_in_hook(x, state):
    hidden = x * state.add_(1).clone()
    hidden.register_hook(lambda gradient: gradient * state.mul_(0.5))
    return hidden


STATEFUL = {
    "both passes": lambda x, state: UpdateInBothPasses.apply(x, state),
    "through data": lambda x, state: UpdateThroughData.apply(x, state),
    "updated after the function": lambda x, state: ReadInBackward.apply(x, state) + state.add_(1),
    "hook": update_in_hook,
}


@pytest.mark.parametrize("name", STATEFUL)
def test_state_that_backward_code_shares(name):
    def run_script(compile):
        run = compile(
            lambda x, state: STATEFUL[name](x.sin(), state).cos().sum() + (x / state.exp()).sum()
        )
        x, state = create_leaves()[0], torch.rand(4)
        loss = run(x, state) + run(x, state)
        before = state.clone()
        return before, grad(loss, x), state

    assert_same_outcome(run_script, fullgraph=name != "hook")


@torch.library.custom_op("segments::record_gradient", mutates_args=())
def record_gradient(x: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
    return x * 2


def store_gradient(context, gradient):
    context.state.copy_(gradient[0])
    return gradient * 2, None


record_gradient.register_fake(lambda x, state: torch.empty_like(x))
record_gradient.register_autograd(
    store_gradient, setup_context=lambda ctx, inputs, output: setattr(ctx, "state", inputs[1])
)


@pytest.mark.parametrize("is_written_in_forward", [False, True])
def test_state_written_by_a_backward_that_dynamo_does_not_trace(is_written_in_forward):
    def function(x, state):
        return record_gradient(x, state.mul_(2) if is_written_in_forward else state).sin().sum()

    def run_script(compile):
        x, state = create_leaves()[0], torch.rand(4)
        return grad(compile(function)(x, state), x), state

    assert_same_outcome(run_script)
