"""Backward passes, what is saved for them, and optimisers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_agrees, check, get_fallback_ops, record_graphs
from torch import nn
from torch.utils.checkpoint import checkpoint


class Network(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.words, self.norm = nn.Embedding(23, 16), nn.LayerNorm(16)
        self.mix = nn.Sequential(
            nn.Linear(16, 40), nn.GELU(), nn.Dropout(dropout), nn.Linear(40, 16)
        )
        self.head = nn.Linear(16, 23)

    def forward(self, ids):
        x = self.words(ids)
        logits = self.head(x + self.mix(self.norm(x)))
        return F.cross_entropy(logits.flatten(0, 1), (ids.flatten() * 7 + 1) % 23)


def collect_saved_tensors(function, *args):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        function(*args)
    return saved


def compute_loss_curve(model, forward, steps):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    torch.manual_seed(1)
    for _ in range(steps):
        loss = forward(torch.randint(23, (4, 9)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def test_two_hundred_steps_with_dropout_follow_eagers_loss_curve():
    model = Network(dropout=0.1)
    eager_model = copy.deepcopy(model)
    with record_graphs() as graphs:
        actual = compute_loss_curve(
            model, torch.compile(model, backend="spotweld", fullgraph=True), 200
        )
    torch.testing.assert_close(
        actual, compute_loss_curve(eager_model, eager_model, 200), rtol=1.3e-5, atol=1.5e-5
    )
    assert actual[-1] < actual[0] / 10
    assert len(graphs) == 2 and get_fallback_ops(graphs) == {"bernoulli_like"}


def test_a_convolutional_network_in_training_mode():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2)
    network = nn.Sequential(*layers, nn.Conv2d(8, 4, 1), nn.AdaptiveAvgPool2d(1))

    def function(state, x):
        return torch.func.functional_call(network, state, x)

    state = dict(network.named_parameters()) | dict(network.named_buffers())
    check(function, state, torch.randn(4, 3, 12, 12))


def test_a_chain_of_cheap_ops_saves_only_its_input():
    x = torch.randn(64, 64, requires_grad=True)
    compiled = check(lambda x: F.gelu(x.sin() * 2).tanh().cos(), x)
    assert [tensor.data_ptr() for tensor in collect_saved_tensors(compiled, x)] == [x.data_ptr()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cross_entropy_saves_no_log_probabilities(dtype):
    logits, labels = torch.randn(8, 500, dtype=dtype, requires_grad=True), torch.randint(500, (8,))
    compiled = check(lambda x, y: F.cross_entropy(x, y), logits, labels)
    large = [
        tensor for tensor in collect_saved_tensors(compiled, logits, labels) if tensor.numel() > 8
    ]
    # Eager does not save the logits, so the caller may overwrite them, and they are copied.
    assert len(large) == 1 and large[0].equal(logits) and large[0].data_ptr() != logits.data_ptr()


def test_saved_tensors_may_come_back_in_another_layout():
    def function(x):
        return (x @ x).sin() * x

    def run_with_hooks(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.t().contiguous(), torch.t):
            return compiled(x)

    compiled = torch.compile(function, backend="spotweld")
    assert_agrees(run_with_hooks, function, [torch.randn(5, 5, requires_grad=True)])


def test_autocast():
    def function(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            return F.mse_loss(F.silu(x @ weight).softmax(-1), x)

    check(function, *(torch.randn(12, 12, requires_grad=True) for _ in range(2)))


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_checkpointing(dropout):
    def block(x, weight):
        return F.dropout((x @ weight).tanh(), dropout) @ weight

    def function(x, weight):
        return checkpoint(block, x, weight, use_reentrant=False)

    x, weight = torch.randn(30, 6, requires_grad=True), torch.randn(6, 6, requires_grad=True)
    compiled = torch.compile(function, backend="spotweld", fullgraph=True)
    assert_agrees(compiled, function, [x, weight])
    like_x = [
        tensor for tensor in collect_saved_tensors(compiled, x, weight) if tensor.shape == x.shape
    ]
    assert [tensor.data_ptr() for tensor in like_x] == [x.data_ptr()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dropout_has_eagers_bits(dtype):
    x = torch.randn(4, 9, 5, dtype=dtype).permute(1, 2, 0).requires_grad_()
    check(lambda x: F.dropout(x, 0.3), x, identical=True, library="bernoulli_like")


def test_a_custom_autograd_function():
    class Rounded(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.round()

        @staticmethod
        def backward(ctx, grad):
            return grad * (ctx.saved_tensors[0].abs() < 1)

    check(lambda x: Rounded.apply(x * 2) + x, torch.randn(33, requires_grad=True))


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.Adam, {}), (torch.optim.AdamW, {})],
    ids=["SGD", "Adam", "AdamW"],
)
def test_optimisers_with_clipping_and_a_schedule_compile_once(kind, settings, foreach):
    def train(prepare, foreach):
        torch.manual_seed(2)
        parameters = [nn.Parameter(torch.randn(shape)) for shape in ((7, 5), (33,), ())]
        # Adam's foreach form asks for this flag before it takes a tensor as its learning rate.
        flags = {"capturable": foreach} if kind is not torch.optim.SGD else {}
        optimizer = kind(parameters, lr=torch.tensor(0.05), foreach=foreach, **flags, **settings)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)

        @prepare
        def step():
            nn.utils.clip_grad_norm_(parameters, 1.0, foreach=foreach)
            optimizer.step()

        counts = []
        for _ in range(20):
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            step()
            schedule.step()
            counts.append(len(graphs))
        return parameters, counts

    with record_graphs() as graphs:
        actual, counts = train(torch.compile(backend="spotweld"), foreach)
    torch.testing.assert_close(actual, train(lambda step: step, foreach=False)[0])
    # SGD's first step, which creates the momentum, is a different program from the later steps.
    assert counts[-1] == counts[kind is torch.optim.SGD] > 0
    assert not get_fallback_ops(graphs)


def aliasing(x, scale):
    """With a view of an input among its results, a graph needs AOTAutograd's wrappers."""
    return (x * scale).sin(), x[0]


def plain(x, scale):
    return (x * scale).sin(), (x > 0).sum()


both_wrappers = pytest.mark.parametrize("function", [plain, aliasing])
USES = {
    "zeros with no memory": lambda y: y.sgn().sum(),
    "negated lazily": lambda y: torch.complex(y.detach(), y).conj().imag.square().sum(),
    "expanded": torch.sum,
    "transposed": lambda y: (y.t() @ y).sum(),
}


def compute_gradient(function, use, **settings):
    x = torch.linspace(-2, 2, 35).view(5, 7).clone().requires_grad_()
    return torch.autograd.grad(use(function(x, torch.tensor(3.0))[0]), x, **settings)[0]


@both_wrappers
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_gradient_may_come_in_any_form(function, use):
    compiled = torch.compile(function, backend="spotweld")
    torch.testing.assert_close(compute_gradient(compiled, use), compute_gradient(function, use))


def test_a_sparse_gradient():
    def use(y):
        return F.embedding(torch.tensor([1, 1, 4]), y, sparse=True).sum()

    compiled = torch.compile(plain, backend="spotweld")
    expected = compute_gradient(plain, lambda y: y[[1, 1, 4]].sum())
    torch.testing.assert_close(compute_gradient(compiled, use), expected)


@both_wrappers
def test_a_graph_runs_backward_again_only_if_it_is_retained(function):
    x = torch.randn(5, 7, requires_grad=True)
    loss = torch.compile(function, backend="spotweld")(x, torch.tensor(3.0))[0].sum()
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(x.grad, 6 * (3 * x).cos())
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@both_wrappers
def test_changing_a_saved_input_is_noticed(function):
    x, scale = torch.randn(5, 7, requires_grad=True), torch.tensor(3.0)
    loss = torch.compile(function, backend="spotweld")(x, scale)[0].sum()
    scale += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_may_be_modified_in_place(dynamic):
    def function(x, scale):
        return (x * scale).flatten(), x.sum(1, keepdim=True), x.argmax(1), x.shape[0] * 2

    def wrap_with_mutation(run):
        return lambda *args: [result.mul_(2) for result in run(*args)[:3]]

    compiled = torch.compile(function, backend="spotweld", dynamic=dynamic)
    args = [torch.randn(5, 7, requires_grad=True), torch.randn(7)]
    assert_agrees(wrap_with_mutation(compiled), wrap_with_mutation(function), args)


def test_an_unused_input_gets_no_gradient():
    x, unused = (torch.randn(5, requires_grad=True) for _ in range(2))
    earlier = unused.exp()
    torch.compile(lambda x, y: x * y.detach(), backend="spotweld")(x, earlier).sum().backward()
    assert unused.grad is None and x.grad.equal(earlier)


def test_compiled_autograd():
    def step(x):
        x.sin().square().sum().backward()

    x = torch.randn(9, requires_grad=True)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(step, backend="spotweld")(x)
    torch.testing.assert_close(x.grad, (2 * x).sin())


def test_resizing_inside_function_transforms():
    def resize(x):
        return F.interpolate(x, scale_factor=1.5, mode="bilinear").sin()

    def function(images):
        gradients = torch.func.vmap(torch.func.grad(lambda x: resize(x).sum()))(images)
        return gradients, torch.func.jvp(resize, (images[0],), (images[1],))

    compiled = torch.compile(function, backend="spotweld", fullgraph=True)
    assert_agrees(compiled, function, [torch.randn(3, 1, 2, 5, 6)])
