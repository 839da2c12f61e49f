"""Gradients with mutable state, unused results and modes, and other kinds of derivative."""

import contextlib
import copy
import functools
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_meets_criterion
from torch import nn
from torch.autograd import forward_ad, grad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import spotweld
from spotweld.frontend import calling

ROUTES = ["direct", "wrapped", "symbolic"]


def make_compiler(route):
    """Returns a compiler for `route`. Returning a view of an input keeps AOTAutograd's wrappers."""

    def compile(function):
        def return_with_alias(*args):
            return function(*args), args[0][None]

        if route == "wrapped":
            compiled = torch.compile(return_with_alias, backend="spotweld")
            return lambda *args: compiled(*args)[0]
        return torch.compile(function, backend="spotweld", dynamic=route == "symbolic")

    return compile


def assert_script_agrees(script, route="direct", **tolerances):
    """Compares `script(compile)` with eager, including the final random generator state."""
    outcomes = []
    for compile in (make_compiler(route), lambda function: function):
        torch.manual_seed(0)
        outcomes.append((script(compile), torch.rand(1)))
    assert_close(*outcomes, equal_nan=True, **tolerances)


def assert_script_meets_criterion(script, route="direct"):
    """Like `assert_script_agrees`, for ill-conditioned results.

    The reference run casts the results of `torch.randn` to float64.
    """

    def run(compile, dtype):
        def sample(*shape, requires_grad=False):
            return randn(*shape).to(dtype).requires_grad_(requires_grad)

        torch.manual_seed(0)
        is_exact = dtype is torch.float64
        with mock.patch("torch.randn", sample) if is_exact else contextlib.nullcontext():
            return script(compile), torch.rand(1)

    randn = torch.randn
    actual = run(make_compiler(route), torch.float32)
    assert_meets_criterion(actual, lambda like: run(lambda f: f, like.dtype), torch.zeros(()))


def make_leaf(*shape):
    return torch.randn(shape, requires_grad=True)


@pytest.mark.parametrize("route", ROUTES)
def test_only_the_wrapped_route_keeps_the_wrappers(route):
    run = make_compiler(route)(lambda x, count: x.sin() * count.add_(1))
    with mock.patch.object(
        calling, "create_direct_function", wraps=calling.create_direct_function
    ) as direct:
        run(make_leaf(3), torch.zeros(3))
    assert direct.called == (route != "wrapped")


def running_scale(x, state):
    y = x * (state.abs() + 1).rsqrt()
    state.lerp_(x.detach(), 0.5)
    return y


def codebook(x, state):
    loss = F.mse_loss(x, state[torch.zeros(3, dtype=torch.long)], reduction="none")
    state.mul_(0.5)
    return loss


def part_of_the_state(x, state):
    y = x * (state.t()[1:2].t() * 2)
    state.data.add_(1)
    return y


OVERWRITING = [running_scale, codebook, part_of_the_state]


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize("function", OVERWRITING)
def test_the_gradient_uses_an_input_as_it_was_before_its_update(function, route):
    def run_script(compile):
        run, x, state = compile(function), make_leaf(3, 4), torch.randn(3, 4)
        return grad((run(x, state) + run(x, state)).sum(), x), state

    assert_script_agrees(run_script, route)


def test_state_may_be_updated_between_the_two_passes():
    def function(x, mean, count):
        return ((x - mean) * (mean.abs() + count).rsqrt()).sin().sum()

    def run_script(compile):
        x, mean, count = make_leaf(6, 4), torch.randn(4), torch.tensor(3)
        loss = compile(function)(x, mean, count)
        mean.data.mul_(2)
        count += 1
        return grad(loss, x)

    assert_script_agrees(run_script)


@pytest.mark.parametrize("route", ROUTES)
def test_inputs_that_eager_does_not_save_may_be_overwritten_between_the_passes(route):
    def function(batch, hidden, bias, table, ids):
        return ((batch / 255 - 0.5) * (hidden + bias).sin() * table[ids].cos()).sum()

    def run_script(compile):
        batch, x, ids = torch.rand(200, 100).numpy(), make_leaf(200, 100), torch.randint(5, (200,))
        hidden, bias, table = x * 2, nn.Parameter(torch.randn(100)), nn.Parameter(make_leaf(5, 100))
        loss = compile(function)(torch.from_numpy(batch), hidden, bias, table, ids)
        batch[:] = 200
        hidden += 1
        bias.data.zero_()
        table.data.zero_()
        return grad(loss, (x, bias, table))

    assert_script_agrees(run_script, route)


@pytest.mark.parametrize("route", ROUTES[:2])
def test_result_that_eager_does_not_save_may_be_overwritten_between_the_passes(route):
    def function(x, weight):
        product = x.detach() @ weight.detach()
        return product, ((product + 1) * x).sum()

    def run_script(compile):
        x = make_leaf(4, 4)
        product, loss = compile(function)(x, make_leaf(4, 4))
        product.numpy()[:] = 0
        return grad(loss, x)

    assert_script_agrees(run_script, route)


def test_a_checkpoint_may_draw_where_nothing_needs_a_gradient():
    def function(x):
        return checkpoint(F.dropout, x, use_reentrant=False)

    assert_script_agrees(lambda compile: compile(function)(torch.ones(9)))


def test_a_draw_of_the_backward_pass_stays_there():
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.slope = x.exp()
            return x * 2

        @staticmethod
        def backward(context, gradient):
            return gradient * context.slope + torch.rand(4)

    def run_script(compile):
        x = make_leaf(4)
        y = compile(lambda x: Noisy.apply(x + 1))(x)
        return torch.rand(2), grad(y.sum(), x)

    assert_script_agrees(run_script)


@pytest.mark.parametrize("route", ROUTES[:2])
def test_library_calls_get_a_gradient_with_the_strides_that_they_need(route):
    def run_script(compile):
        run, gradients = compile(lambda v, g: torch._weight_norm(v, g, 0)), []
        for seed in (torch.ones(()).expand(4, 5), torch.randn(5, 4).t()):
            direction, gain = make_leaf(4, 5), make_leaf(4, 1)
            gradients += grad(run(direction, gain), (direction, gain), seed)
        return gradients

    assert_script_agrees(run_script, route)


def test_an_overwritten_input_may_itself_need_a_gradient():
    def run_script(compile):
        x, weight = make_leaf(5), make_leaf(5)
        hidden = x * 2
        y = compile(lambda h, w: ((h + 1).sin() * w, h.add_(w))[0])(hidden, weight)
        return grad((y * hidden).sum(), (x, weight))

    assert_script_agrees(run_script)


@pytest.mark.parametrize("budget", [0.0, 0.2, 1.0])
def test_nothing_is_drawn_again_under_a_memory_budget(budget):
    def function(x):
        torch.rand(3)
        return F.dropout((x @ x + torch.randn(6)).sin(), 0.5) @ x * torch.rand_like(x)

    def run_script(compile):
        x = make_leaf(6, 6)
        return grad(compile(function)(x).sum(), x)

    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_script_agrees(run_script)


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize(("forward", "backward"), [(True, False), (False, True)])
def test_the_backward_pass_has_its_own_autocast_state(forward, backward, route):
    def multiply_without_autocast(x, weight):
        with torch.autocast("cpu", enabled=False):
            return x @ weight

    def run_script(compile):
        x, weight = make_leaf(4, 3), make_leaf(3, 2)
        with torch.autocast("cpu", enabled=forward):
            loss = compile(multiply_without_autocast)(x, weight).square().sum()
        with torch.autocast("cpu", enabled=backward):
            return grad(loss, (x, weight))

    assert_script_agrees(run_script, route)


@pytest.mark.parametrize("route", ROUTES[:2])
def test_a_product_that_autocast_narrows_passes_on_a_wide_gradient(route):
    def run_script(compile):
        x, weight = make_leaf(4, 3), make_leaf(3, 2)
        loss = compile(lambda x, weight: x.softmax(1) @ weight)(x, weight).sum()
        with torch.autocast("cpu"):
            return grad(loss, (x, weight))

    assert_script_agrees(run_script, route)


@pytest.mark.parametrize("route", ROUTES)
def test_a_result_whose_elements_overlap_takes_a_gradient_for_each(route):
    def run_script(compile):
        x = make_leaf(3, 5)
        windows = compile(lambda x: x.sin().unfold(1, 3, 1))(x)
        return grad(windows, x, torch.arange(27.0).view(3, 3, 3))

    assert_script_agrees(run_script, route)


def test_batched_gradients_of_one_16_bit_type_under_autocast_to_the_other():
    def run_script(compile):
        x = make_leaf(3).detach().bfloat16().requires_grad_()
        result = compile(lambda x: x * 2)(x)
        with torch.autocast("cpu", torch.float16):
            return grad(result, x, torch.eye(3).bfloat16(), is_grads_batched=True)

    assert_script_agrees(run_script, ROUTES[0])


@pytest.mark.parametrize("route", ROUTES)
def test_unused_results_stay_out_of_the_gradient(route):
    def function(x, head):
        left, right = (x * 2).chunk(2)
        return left.square(), right.sqrt(), (x.abs().log() * head).sum(), x + 1

    def run_script(compile):
        run, outcomes = compile(function), []
        for used in ([0], [1], [0, 3], [2], [0, 1, 2, 3]):
            x, head = torch.tensor([1.5, 0, -2, 0], requires_grad=True), make_leaf(4)
            results = run(x, head)
            outcomes.append(grad(sum(results[n].sum() for n in used), (x, head), allow_unused=True))
        return outcomes

    assert_script_agrees(run_script, route)


def test_no_gradient_is_passed_on_as_none():
    def run_script(compile):
        x, y = torch.zeros(3, requires_grad=True), make_leaf(3)
        first, _ = compile(lambda a, b: (a * 2, b * 2))(y, compile(torch.sqrt)(x))
        return grad(first.sum(), (x, y), allow_unused=True)

    assert_script_agrees(run_script)


NORMS = {
    "batch": lambda x, scale: F.batch_norm(x, None, None, scale, training=True),
    "tracked": lambda x, scale: F.batch_norm(
        x, scale.detach() * 0, torch.ones(4), scale, None, True
    ),
    "group": lambda x, scale: F.group_norm(x, 2, scale, torch.zeros(4)),
    "layer": lambda x, scale: F.layer_norm(x, (4,), scale, torch.zeros(4)),
}


def test_narrow_activations_keep_wide_statistics():
    def apply_norms(x, scales):
        return [norm(x, scale) for norm, scale in zip(NORMS.values(), scales, strict=True)]

    x, seed = (torch.randn(16, 4, 4) + 20).bfloat16(), torch.randn(16, 4, 4).bfloat16()
    scales = [make_leaf(4) for _ in NORMS]
    actual = grad(torch.compile(apply_norms, backend="spotweld")(x, scales), scales, [seed] * 4)
    expected = grad(apply_norms(x.float(), scales), scales, [seed.float()] * 4)
    assert_close(actual, expected, rtol=1.3e-5, atol=1.5e-5)


def attention(x, weight):
    heads = (x @ weight).view(1, 2, -1, 4)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


def straight_through(x, weight):
    with torch.no_grad():
        scale = x.abs().mean()
    y = x @ weight / scale
    return (y + (y.round() - y).detach()).pow(3)


def written_in_parts(x, weight):
    y = x + weight[0]
    y[:, :2] = y[:, 2:].tanh()
    return y.mul_(2).sin()


class ScaledExponential(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        y = x.exp() * scale
        context.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(context, gradient):
        x, y = context.saved_tensors
        return gradient * y, (gradient * x.exp()).sum(0)


SMOOTH = {
    "a user's function": lambda x, w: ScaledExponential.apply(x + 1, w[0]),
    "a frozen layer": lambda x, w: F.silu(F.linear(x, w.detach(), w[0])).exp(),
    "a sum of inputs": lambda x, w: (x + x.new_ones(1) * w[0]).sin(),
    "masks": lambda x, w: (x @ w).clamp(-1, 1).square() + (x + 1).abs() ** 3,
    "dropout": lambda x, w: F.dropout(x @ w + torch.randn(4), 0.4).tanh(),
    "norms": lambda x, w: F.group_norm(F.layer_norm(x, (4,), w[0], w[1]), 1, w[2]).sin(),
    "a loss": lambda x, w: F.cross_entropy(x @ w, torch.arange(len(x)) % 4),
    "checkpointing": lambda x, w: checkpoint(
        lambda x: F.dropout(x @ w, 0.5).tanh(), x, use_reentrant=False
    ),
    "attention": attention,
    "straight through": straight_through,
    "written in parts": written_in_parts,
}


def compute_derivatives(run, rows=6, orders=2):
    """Returns gradients up to `orders`, with `run`'s input freed and an eager term in the loss."""
    x, weight = make_leaf(rows, 4), make_leaf(4, 4)
    with sdpa_kernel(SDPBackend.MATH):
        value, gradients = run(x * 0.5, weight).sin().sum() + x.cos().sum(), []
    for order in range(orders):
        gradients += grad(value, (x, weight), create_graph=order < orders - 1)
        value = gradients[-2].square().sum() + gradients[-1].sum()
    return gradients


@pytest.mark.parametrize(("index", "name"), list(enumerate(SMOOTH)))
def test_second_derivatives(index, name):
    script = lambda compile: compute_derivatives(compile(SMOOTH[name]))  # noqa: E731
    assert_script_meets_criterion(script, ROUTES[index % len(ROUTES)])


def test_second_derivatives_with_a_float_that_varies():
    def run_script(compile):
        run = compile(lambda x, w, scale: (x * (scale * 2) + w[0]).tanh() / scale)
        return [compute_derivatives(functools.partial(run, scale=scale)) for scale in (0.3, 0.7)]

    assert_script_meets_criterion(run_script, "symbolic")


def test_a_second_derivative_of_control_flow_is_refused_and_not_dropped():
    run = make_compiler("direct")(
        lambda x, w: torch.cond(w.sum() > 0, torch.sin, torch.cos, (x @ w,))
    )
    with pytest.raises(spotweld.CompilerError, match="cond only once"):
        compute_derivatives(run)


def test_third_derivatives_at_several_sizes():
    def run_script(compile):
        run = compile(lambda x, w: (x @ w).tanh())
        return [compute_derivatives(run, rows, orders=3) for rows in (3, 5)]

    assert_script_meets_criterion(run_script, "symbolic")


def test_a_gradient_penalty_through_batch_norm():
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.LeakyReLU(0.2, True), nn.Conv2d(3, 1, 2)
    original = nn.Sequential(*layers)

    def run_script(compile):
        critic = copy.deepcopy(original).to(make_leaf().dtype)
        run = compile(critic)
        for _ in range(2):
            x = make_leaf(4, 2, 5, 5)
            score = run(x).sum()
            (slope,) = grad(score, x, create_graph=True)
            (score + (slope.norm() - 1).square()).backward()
        return [parameter.grad for parameter in critic.parameters()], critic.state_dict()

    assert_script_meets_criterion(run_script)


def test_second_derivatives_through_modified_inputs_and_returned_views():
    def function(h, x):
        y = (h.mul_(x) + 1).tanh()
        return y[:2], y[1:]

    def run_script(compile):
        x = make_leaf(5)
        hidden = x.sin() + 0
        left, right = compile(function)(hidden, x)
        (slope,) = grad(left.sum() * right.sum() + hidden.square().sum(), x, create_graph=True)
        return slope, grad(slope.square().sum(), x)

    assert_script_agrees(run_script)


def test_training_keeps_no_input_that_it_does_not_save():
    run = torch.compile(lambda a, b: (a + b).exp(), backend="spotweld")
    for _ in range(2):
        left, right = make_leaf(9) * 2, make_leaf(9) * 2
        loss = run(left, right)
    storage_refs = [weakref.ref(tensor.untyped_storage()) for tensor in (left, right)]
    del left, right
    gc.collect()
    assert loss.grad_fn and not any(reference() is not None for reference in storage_refs)


@pytest.mark.parametrize("route", ROUTES[:2])
def test_batches_of_gradients(route):
    def run_script(compile):
        run, x = compile(lambda x: (x.cos() * x).view(2, 2).t() @ x[:2]), make_leaf(4)
        y, functional = run(x), torch.autograd.functional
        rows = torch.vmap(lambda seed: grad(y, x, seed, retain_graph=True))(torch.eye(2))
        jacobian = functional.jacobian(run, x, create_graph=True, vectorize=True)
        hessian = functional.hessian(lambda x: run(x).sum(), x, vectorize=True)
        return rows, jacobian, grad(jacobian.square().sum(), x), hessian

    assert_script_agrees(run_script, route)


@pytest.mark.parametrize("route", ROUTES[:2])
def test_forward_mode(route):
    def run_script(compile):
        run, x = compile(lambda x: x.sin() * x), make_leaf(5)
        before = run(x)
        with forward_ad.dual_level():
            dual, seed = (forward_ad.make_dual(x, torch.randn(5)) for _ in range(2))
            results = (
                run(dual),
                *grad(run(dual).sum(), dual),
                *grad(before, x, seed.detach() * seed),
            )
            return [tuple(forward_ad.unpack_dual(result)) for result in results]

    assert_script_agrees(run_script, route)


@pytest.mark.parametrize("route", ROUTES)
def test_compiled_autograd_after_a_compiled_forward_pass(route):
    def run_script(compile):
        x = make_leaf(3, 3)
        loss = compile(lambda x: ((x @ x).sin(), x.sqrt()))(x)[0].sum()
        backward = torch.compile(backend="spotweld")
        with torch._dynamo.compiled_autograd._enable(backward):
            loss.backward()
        return x.grad

    assert_script_agrees(run_script, route)


def test_second_derivatives_of_tensor_subclasses_are_refused_and_not_dropped():
    from torch.testing._internal.two_tensor import TwoTensor

    x = TwoTensor(torch.randn(3), torch.randn(3)).requires_grad_()
    y = torch.compile(lambda x: x.exp(), backend="spotweld")(x * 2) + x.sin()
    (slope,) = grad(y.sum(), x, create_graph=True)
    assert_close(slope.a, 2 * (2 * x.a).exp() + x.a.cos())
    with pytest.raises(spotweld.CompilerError, match="higher derivative"):
        grad(slope.sum(), x)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "loss", [lambda y: y.sum().square(), lambda y: y.t().flatten().sin().sum()]
)
def test_a_second_derivative_through_a_gradient_that_is_not_contiguous(loss, route):
    def run_script(compile):
        x, weight = make_leaf(3, 4), make_leaf(3, 4)
        (slope,) = grad(loss(compile(lambda a, b: a * b)(x, weight)), x, create_graph=True)
        return grad(slope.sum(), (x, weight))

    assert_script_agrees(run_script, route)
