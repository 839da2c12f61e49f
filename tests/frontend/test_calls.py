"""Programs that are traced or called without AOTAutograd still behave as eager does."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_agrees
from torch.testing import assert_close

from spotweld.frontend import compilation
from spotweld.torch_internals.ahead_of_time import compile_ahead_of_time
from spotweld.torch_internals.tensors import create_tensor_guard


def compile_function(function, **settings):
    return torch.compile(function, backend="spotweld", **{"fullgraph": True, **settings})


def needs_autograd_tracing(function, *args):
    wrapped = compile_ahead_of_time
    with mock.patch.object(compilation, "compile_ahead_of_time", wraps=wrapped) as spy:
        assert_agrees(compile_function(function), function, args)
    return spy.called


def swap(x, y):
    original = x.clone()
    x.copy_(y)
    y.copy_(original)


def under_autocast(x, y):
    with torch.autocast("cpu"):
        return x @ y


RECORDED = {
    "functional": lambda x, y: F.layer_norm(x @ y, (4,)).split(2),
    "views of inputs": lambda x, y: (x.t(), y[1:]),
    "views of a temporary": lambda x, y: ((z := x + y), z.t()),
    "a temporary in place": lambda x, y: (x * 2).add_(y).relu_(),
    "a slice in place": lambda x, y: x[1].add_(y[0]) * 2,
    "an input in place": lambda x, y: x.mul_(y),
    "foreach": lambda x, y: torch._foreach_mul_([x, y], 2),
    "a swap": swap,
    "running statistics": lambda x, y: F.batch_norm(x, y[0], y[1], training=True),
    "an unused draw": lambda x, y: (torch.rand(3), x + torch.rand(4))[1],
    "autocast inside": under_autocast,
    "vmap": lambda x, y: torch.vmap(torch.dot)(x, y),
}
LEFT_TO_AUTOGRAD = {
    "a view of a modified input": lambda x, y: x.add_(1)[0],
    "control flow": lambda x, y: torch.cond(y.sum() > 0, torch.sin, torch.cos, (x,)),
    "a size from data": lambda x, y: x[y > 0] * 2,
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", RECORDED | LEFT_TO_AUTOGRAD)
def test_which_graphs_need_autograd_tracing(name, mode):
    function = (RECORDED | LEFT_TO_AUTOGRAD)[name]
    with mode():
        used = needs_autograd_tracing(function, torch.randn(4, 4), torch.rand(4, 4))
    assert used == (name in LEFT_TO_AUTOGRAD)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_detached_parameter_needs_no_gradient(mode):
    weight = torch.nn.Parameter(torch.ones(3))
    with mode():
        results = compile_function(lambda w: (w.detach(), w.detach()[1:], w[1:].detach(), w + 1))(
            weight
        )
    assert not any(result.requires_grad for result in results) and results[1] is not results[2]


@pytest.mark.parametrize("dynamic", [False, True])
def test_assigning_data_leaves_old_aliases_alone(dynamic):
    def step(weight):
        weight.data = weight.data - 1

    weight = torch.nn.Parameter(torch.ones(2))
    before = weight.detach()
    with torch.no_grad():
        compile_function(step, dynamic=dynamic)(weight)
    assert (before.tolist(), weight.tolist()) == ([1, 1], [0, 0])


DETACHING = [
    lambda y: (y[:, :3], y[:, 3:], y.detach()),
    lambda y: (y, y.detach()[1:], y.detach()),
    lambda y: (y.detach(), y.t(), y.data),
]


@pytest.mark.parametrize("split", DETACHING)
def test_a_detached_result_beside_views_of_the_same_tensor(split):
    def compute_outcome(run):
        x = torch.ones(2, 5, requires_grad=True)
        results = run(x)
        gradient = torch.autograd.grad(sum(result.square().sum() for result in results), x)
        return gradient, [result.requires_grad for result in results]

    def function(x):
        return split(x.tanh())

    assert_close(compute_outcome(compile_function(function)), compute_outcome(function))


def test_equal_views_are_separate_objects():
    first, second = compile_function(lambda x: ((y := x + 1)[:], y.view_as(y)))(torch.ones(2, 3))
    first.t_()
    assert second.shape == (2, 3) and first.data_ptr() == second.data_ptr()


def test_a_view_taken_without_autograd_passes_on_no_gradient():
    def function(x):
        with torch.no_grad():
            view = x[0]
        return view, x * 2

    x = torch.ones(2, 2, requires_grad=True)
    actual, expected = (
        torch.autograd.grad(torch.mul(*f(x)).sum(), x)
        for f in (compile_function(function), function)
    )
    assert_close(actual, expected)


@pytest.mark.xfail(
    torch.__version__ < "2.13",
    reason="AOTAutograd 2.11 differentiates a view taken under no_grad, so the graph falls back",
    raises=torch._dynamo.exc.BackendCompilerFailed,
)
def test_a_view_taken_without_autograd_has_its_bases_flag():
    def function(x):
        hidden = x.sin()
        with torch.no_grad():
            return hidden[0]

    view = compile_function(function)(torch.ones(2, 2, requires_grad=True))
    assert view.requires_grad and view.grad_fn is None


def test_a_bad_index_leaves_a_counter_as_it_was():
    def function(table, ids, calls):
        rows = table[ids].softmax(1)
        calls.add_(1)
        return rows

    calls = torch.zeros(())
    with pytest.raises(IndexError):
        compile_function(function)(torch.ones(3, 40), torch.tensor([1, 3]), calls)
    assert calls == 0


def test_a_graph_that_turns_autograd_on_keeps_its_gradients():
    def function(x):
        with torch.enable_grad():
            return x.sin()

    x = torch.randn(3, requires_grad=True)
    with torch.no_grad():
        result = compile_function(function)(x)
    assert_close(torch.autograd.grad(result.sum(), x)[0], x.cos())


def test_a_graph_that_leaves_autograd_off_does_so():
    def function(x):
        torch.set_grad_enabled(False)
        return x + 1

    with torch.enable_grad():
        compile_function(function)(torch.ones(3))
        assert not torch.is_grad_enabled()


@pytest.mark.parametrize("dynamic", [False, True])
def test_library_calls_are_not_cast_again(dynamic):
    def function(x):
        with torch.autocast("cpu", enabled=False):
            exact = x @ x
        return exact + 1, x @ x

    with torch.autocast("cpu"):
        assert_agrees(compile_function(function, dynamic=dynamic), function, [torch.randn(4, 4)])


@pytest.mark.parametrize("dynamic", [False, True])
def test_modified_inputs_get_a_new_version(dynamic):
    x, y = torch.ones(3), torch.ones(3)
    program = compile_function(lambda x, y: x.add_(y).sum(), dynamic=dynamic)
    program(x, y)
    versions = x._version, y._version
    program(x, y)
    assert x._version > versions[0] and y._version == versions[1]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_float64_scalar_tensor_is_updated_in_place(dynamic):
    def function(total, x, scale):
        total.add_(x.sum() * scale)
        return F.leaky_relu(x, scale)

    program, total = (
        compile_function(function, dynamic=dynamic),
        torch.tensor(1.0, dtype=torch.float64),
    )
    for scale in (0.5, 0.25):
        assert program(total, -torch.ones(4), scale).tolist() == [-scale] * 4
    assert total == -2


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("change", [lambda x: x.copy_(x.flip(0)), lambda x: x.view(-1).add_(1)])
def test_views_of_a_modified_input_start_where_it_does(change, training):
    def function(x, weight):
        change(x)
        return weight * 2, x.reshape(x.shape[::-1]), x[1:].chunk(2, 1)[1]

    program, weight = (
        compile_function(function, dynamic=True),
        torch.ones(2, requires_grad=training),
    )
    for start in (3, 5):
        actual, expected = (
            run(torch.arange(40.0)[start : start + 24].view(4, 6).detach(), weight)
            for run in (program, function)
        )
        assert_close(actual, expected)


def update(a, b):
    a.mul_(2)
    return a + b


def update_through_the_library(a, b):
    torch.view_as_complex(a.view(-1, 2)).mul_(1j)
    return a + b


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", [update, update_through_the_library])
@pytest.mark.parametrize("first", [None, 4, 2, 0])
def test_inputs_may_start_or_stop_overlapping(first, function, dynamic):
    def compute_outcome(run, start):
        memory = torch.arange(8.0)
        second = torch.ones(4) if start is None else memory[start : start + 4]
        return run(memory[:4], second), memory

    program = compile_function(function, dynamic=dynamic)
    for start in (first, 2, None, 4, 0, 1):
        assert_close(compute_outcome(program, start), compute_outcome(function, start))


def test_overlap_is_seen_between_separate_storages_and_in_training():
    def compute_outcome(run, start):
        memory, weight = torch.arange(8.0).numpy(), torch.ones(4, requires_grad=True)
        a, b = torch.from_numpy(memory[:4]), torch.from_numpy(memory[start : start + 4])
        result = run(a, b, weight)
        return result, a, torch.autograd.grad(result.sum(), weight)

    def function(a, b, weight):
        return update(a, b) * weight

    program = compile_function(function)
    for start in (4, 2):
        assert_close(compute_outcome(program, start), compute_outcome(function, start))


def test_only_our_frames_lose_dynamos_profiler_marks():
    def collect_labels(backend):
        function = torch.compile(lambda x: x + 1, backend=backend)
        function(torch.ones(3))
        with torch.profiler.profile() as profile:
            function(torch.ones(3))
        return {event.name for event in profile.events()}

    assert "Pregraph bytecode" not in collect_labels("spotweld")
    assert "Pregraph bytecode" in collect_labels("eager")


def test_a_tensor_guard_sees_layouts_modes_and_repeats():
    x = torch.ones(2, 2)
    for guard in (create_tensor_guard([x, x.clone()]), create_tensor_guard([x, x])):
        assert guard(x, x + 1)
        assert not any(
            guard(x, mismatched) for mismatched in (x.t(), x[:1], x.double(), 1, x.to("meta"))
        )
        with torch.autocast("cpu"):
            assert not guard(x, x + 1)
    assert create_tensor_guard([x, x])(x, x)


def test_a_graph_that_modifies_an_input_keeps_products_wide_that_are_outside_autocast():
    def step(x, count):
        count.add_(1)
        with torch.autocast("cpu", enabled=False):
            return (x @ x).double()

    x = torch.tensor([[1001.0, 1], [1, 1]])
    with torch.autocast("cpu"):
        assert compile_function(step)(x, torch.zeros(1)).tolist() == [[1002002, 1002], [1002, 2]]


def test_the_default_dtype_of_autocast_may_change_between_calls():
    @compile_function
    def square(x):
        with torch.autocast("cpu"):
            return x @ x

    assert square(torch.ones(2, 2)).dtype is torch.bfloat16
    with torch.autocast("cpu", torch.float16, enabled=False):
        assert square(torch.ones(2, 2)).dtype is torch.float16
