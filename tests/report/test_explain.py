"""spotweld.explain reports what ran, and leaves all state unchanged."""

import copy
import dataclasses
import logging
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from concurrent_mutation import mutate_concurrently, mutate_during_compile
from saving import Model
from torch import nn

import spotweld

FLOAT_BYTES = 4


def layer(x, bias, weight):
    hidden = F.gelu(x + bias)
    return (hidden @ weight).softmax(-1)


def layer_with_call(x, bias):
    hidden = F.gelu(x + bias)
    return hidden.view(2, 16, 16).matrix_exp().softmax(-1)


def make_layer_inputs(requires_grad=False):
    return torch.randn(8, 64), torch.randn(64, requires_grad=requires_grad), torch.randn(64, 32)


def test_kernels_and_library_calls():
    report = spotweld.explain(layer_with_call, *make_layer_inputs()[:2])
    assert [kernel.ops for kernel in report.kernels] == [["add", "gelu"], ["_softmax"]]
    (first, second), (call,) = report.kernels, report.library_calls
    assert (call.name, call.reason) == ("linalg_matrix_exp", "no lowering")
    assert call.after == [first] and second.after == [call]
    line = layer_with_call.__code__.co_firstlineno + 1
    assert {(origin.file, origin.line) for origin in first.origins} == {(__file__, line)}
    assert "normal_cdf" in first.loops and "define" in first.llvm and "ret" in first.assembly
    for part in ("2 kernels", "add, gelu", f"test_explain.py:{line}", "pointwise", "generate code"):
        assert part in str(report)
    assert all(seconds > 0 for seconds in report.compile_seconds.values())


def test_bytes_moved_and_saved():
    (kernel,) = spotweld.explain(lambda x, b: (x + b).tanh() * x, *make_layer_inputs()[:2]).kernels
    tensor_bytes, row_bytes = 8 * 64 * FLOAT_BYTES, 64 * FLOAT_BYTES
    in_eager = (2 * tensor_bytes + row_bytes) + 2 * tensor_bytes + 3 * tensor_bytes
    assert kernel.bytes_moved == 2 * tensor_bytes + row_bytes
    assert kernel.bytes_saved == in_eager - kernel.bytes_moved


def test_an_update_moves_only_what_changes():
    def update(cache, position, value):
        cache.index_copy_(0, position, value)

    report = spotweld.explain(update, torch.zeros(1000, 16), torch.tensor([3]), torch.ones(1, 16))
    assert sum(kernel.bytes_moved for kernel in report.kernels) < 4 * 16 * FLOAT_BYTES


def test_refusals_are_in_plain_words():
    report = spotweld.explain(lambda x: x / x.sum(0) / x.sum(1, True), torch.randn(300, 400))
    assert len(report.kernels) > 1 and report.refusals
    assert "stays apart from sum" in str(report) and report.refusals[0].reason in str(report)


@pytest.mark.parametrize("width", [3, 64])
def test_each_promotion_counts_once(width):
    def shifted(x):
        return (x - x.amax(1, True)).sum(1) + (x - x.amin(1, True)).sum(1)

    promotions = spotweld.explain(shifted, torch.randn(8, width)).promotions
    assert [origin.op for origin in promotions] == ["aten.amax.default", "aten.amin.default"]
    assert not spotweld.explain(lambda x: x.amax(1), torch.randn(8, width)).promotions


def test_graph_breaks_and_the_backward_pass():
    def broken(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return {"loss": y.exp().sum()}

    x = torch.randn(40, requires_grad=True)
    report = spotweld.explain(broken, x)
    assert [graph.kind for graph in report.graphs] == ["forward"] * 2 + ["backward"] * 2
    assert [graph_break.line for graph_break in report.graph_breaks] == [
        broken.__code__.co_firstlineno + 2
    ]
    assert len(report.kernels) == 4 and x.grad is None
    with torch.no_grad():
        assert len(spotweld.explain(broken, x).kernels) == 2


def test_a_backward_pass_that_cannot_run_is_a_note():
    @torch.compiler.disable
    def spoiled(x):
        return x.exp().add_(1)

    report = spotweld.explain(lambda x: spoiled(x * 2), torch.randn(4, requires_grad=True))
    assert len(report.kernels) == 1 and "The backward pass could not run" in str(report)


def test_control_flow_counts_what_ran():
    def powers(x, weight):
        start = torch.tensor(0), x
        return torch.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, x @ weight), start)

    def branch(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    report = spotweld.explain(powers, torch.randn(4, 4), torch.randn(4, 4))
    assert sum("mm" in kernel.ops for kernel in report.kernels) == 3
    assert [kernel.ops for kernel in report.kernels].count(["lt"]) == 4
    ops = [op for kernel in spotweld.explain(branch, torch.ones(4)).kernels for op in kernel.ops]
    assert "sin" in ops and "cos" not in ops


def test_nothing_compiled():
    report = spotweld.explain(lambda scalar: scalar + 1, 1)
    assert not report.kernels and "nothing was compiled" in str(report)
    assert "nothing was compiled" in report.measure().html()


def test_keywords_reach_the_function():
    report = spotweld.explain(lambda x, function: function(x), torch.ones(3), function=torch.cos)
    assert report.kernels[0].ops == ["cos"]


def test_measuring():
    x = torch.zeros(1000)
    report = spotweld.explain(lambda x: x.add_(1), x)
    assert report.kernels[0].seconds is None and "of copy" not in str(report)
    (kernel,) = report.measure(repeats=3).kernels
    assert kernel.seconds > 0 and kernel.copy_seconds > 0 and "of copy" in str(report)
    assert not x.any()


def test_measuring_leads_with_the_costliest_steps():
    report = spotweld.explain(layer_with_call, *make_layer_inputs()[:2])
    assert report.library_calls[0].seconds is None and "Costliest" not in str(report)
    assert report.measure(repeats=2).library_calls[0].seconds > 0
    # The order must follow from the times, whatever they are.
    for seconds, step in zip((1, 2, 5), [*report.kernels, *report.library_calls], strict=True):
        step.seconds = seconds
    title, _, *rows = str(report).split("\n\n")[1].splitlines()
    assert title == "Costliest steps"
    assert [row.split()[:6] for row in rows] == [
        ["62%", "5", "s", "1", "library", "call"],
        ["25%", "2", "s", "1", "kernel", "1"],
        ["12%", "1", "s", "1", "kernel", "0"],
    ]


def test_control_flow_has_no_time_of_its_own():
    def branches(x):
        return torch.cond(x.sum() > 0, torch.matrix_exp, torch.cos, [x])

    report = spotweld.explain(branches, torch.ones(3, 3)).measure(repeats=2)
    timed = {call.name: call.seconds is not None for call in report.library_calls}
    assert timed == {"cond": False, "linalg_matrix_exp": True}


def test_an_exported_program_shows_its_obstacles():
    inputs = make_layer_inputs()[:2]
    report = spotweld.explain(torch.export.export(nn.Linear(64, 3), inputs[:1]))
    assert report.kernels and report.obstacles == [] and "to saving\n  none" in str(report)
    assert [graph.kind for graph in report.graphs] == ["forward"]
    exported = torch.export.export(Model(lambda _, *a: layer_with_call(*a)), inputs)
    report = spotweld.explain(exported, *inputs)
    (obstacle,) = report.obstacles
    assert "matrix_exp" in obstacle and obstacle in str(report) and "matrix_exp" in report.html()


def test_a_training_step_changes_nothing():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(x):
        loss = model(x).square().sum()
        loss.backward()
        optimizer.step()
        return loss

    x = torch.randn(4, 8)
    gradient = model[0].bias.grad = torch.ones(8)
    weights, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = spotweld.explain(step, x)
    assert [graph.kind for graph in report.graphs] == ["forward", "backward", "forward"]
    assert "Notes" not in str(report)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert model[0].bias.grad is gradient and gradient.eq(1).all() and model[0].weight.grad is None
    assert not optimizer.state and torch.get_rng_state().equal(generator)


@dataclasses.dataclass(slots=True)
class Cache:
    keys: torch.Tensor
    history: list


class Shared:
    total, uses = torch.zeros(3), 0

    @classmethod
    def use(cls):
        cls.uses += 1
        cls.latest = cls.total.add_(1)


calls = 0


def test_python_state_changes_nothing(monkeypatch):
    # Shared generators are rewound only if no other thread has run, and pytest has its own threads.
    monkeypatch.setattr("spotweld.report.randomness._read_other_thread_cpu_times", dict)
    steps, array, generator = 0, numpy.zeros(3), torch.Generator()

    def mutate_state(x, cache, table):
        global calls
        nonlocal steps
        calls, steps = calls + 1, steps + 1
        cache.keys = torch.cat([cache.keys, x.neg_()])
        cache.history.append(random.random() + numpy.random.rand())
        table["noise"] = torch.rand(3, generator=generator)
        table.pop("matrix").t_()
        Shared.use()
        array[0] = 1

    x, keys, matrix = torch.zeros(3), torch.ones(2), torch.ones(2, 5)
    cache, table = Cache(keys, []), {"matrix": matrix}
    states = random.getstate(), numpy.random.get_state()[2], generator.get_state().tolist()
    assert spotweld.explain(mutate_state, x, cache, table).kernels
    assert not x.signbit().any() and not Shared.total.any() and not array.any()
    assert cache.keys is keys and not cache.history and (calls, steps) == (0, 0)
    assert Shared.uses == 0 and not hasattr(Shared, "latest")
    assert list(table) == ["matrix"] and matrix.shape == (2, 5)
    assert states == (
        random.getstate(),
        numpy.random.get_state()[2],
        generator.get_state().tolist(),
    )


def test_other_threads_keep_their_work():
    with mutate_concurrently() as server:

        def step(x):
            server.jobs.append("mine")
            server.statistics.add_(100)
            server.yield_to_other_thread()
            return F.dropout(x) * server.weight

        assert spotweld.explain(step, torch.ones(2)).kernels


def test_draws_of_another_thread_during_compilation_are_not_rewound(monkeypatch):
    with mutate_concurrently() as server:
        mutate_during_compile(monkeypatch, server)
        assert spotweld.explain(torch.sin, torch.ones(2, requires_grad=True)).kernels


def test_decorated_and_scheduled_steps_change_nothing():
    class Base(nn.Module):
        def forward(self, x):
            global calls
            calls += 1
            return self.total.add_(x)

    class Model(Base):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(2))
            self.weight = nn.Parameter(torch.ones(2))

        @torch.no_grad()
        def forward(self, x):
            return super().forward(x) * self.weight

    model = Model()
    compiled, model.weight.grad = torch.compile(model, backend="spotweld"), torch.ones(2)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step = lambda x: (compiled(x), optimizer.step(), scheduler.step())  # noqa: E731
    assert len(spotweld.explain(step, torch.ones(2)).kernels) >= 2
    assert calls == 0 and not model.total.any() and model.weight.eq(1).all()
    assert not optimizer.state and scheduler.get_last_lr() == [1e-3]


def test_the_callers_autograd_graph_survives():
    weight, scale = torch.randn(5, requires_grad=True), torch.full((5,), 2.0)
    hidden = weight * scale
    report = spotweld.explain(lambda h, s: h.relu_() * s.add_(1), hidden, scale)
    assert report.graphs[-1].kind == "backward"
    hidden.sum().backward()
    assert weight.grad.eq(2).all()


def test_an_error_still_restores():
    def mutate_and_raise(x):
        x.add_(1)
        torch._dynamo.graph_break()
        raise KeyError("mine")

    x = torch.zeros(3)
    with pytest.raises(KeyError, match="mine"):
        spotweld.explain(mutate_and_raise, x)
    assert not x.any()


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(3).expand(4, 3),
        lambda: torch.ones(0, 3),
        lambda: torch.ones(2, 3).to_sparse(),
        lambda: torch.ones(3, dtype=torch.complex64).conj(),
        torch.inference_mode()(lambda: torch.ones(3)),
    ],
)
def test_unusual_arguments(make):
    x = make()
    spotweld.explain(lambda x: x * 2, x)
    torch.testing.assert_close(x, make())


def test_a_lazy_module_is_refused():
    with pytest.raises(ValueError, match="called once first"):
        spotweld.explain(nn.LazyLinear(3), torch.ones(2, 2))


def test_other_compiles_neither_confuse_it_nor_notice():
    modules = []

    def backend(module, inputs):
        modules.append(module)
        return module

    def double(x):
        return x * 2

    compiled = torch.compile(double, backend=backend)
    for size in range(3, 5 + torch._dynamo.config.recompile_limit):
        assert (
            spotweld.explain(double, torch.ones(size)).kernels[0].bytes_moved
            == 2 * size * FLOAT_BYTES
        )
    compiled(torch.ones(50))
    assert len(modules) == 1 and len(modules[0].graph.find_nodes(op="placeholder")) == 1
    assert len(spotweld.explain(compiled, torch.ones(50)).kernels) == 1
    compiled(torch.ones(50))
    assert len(modules) == 1


def test_a_module_that_is_already_compiled():
    x, model = torch.randn(4, 8), nn.Sequential(nn.GELU(), nn.Tanh())
    wrapped = torch.compile(model, backend="spotweld")
    wrapped(x)
    assert len(spotweld.explain(wrapped, x).kernels) == 1
    model.compile(backend="spotweld")
    model(x)
    assert len(spotweld.explain(model, x).kernels) == 1


def test_the_profiler_and_the_log_name_kernels(caplog):
    compiled, inputs = torch.compile(layer_with_call, backend="spotweld"), make_layer_inputs()[:2]
    with caplog.at_level(logging.INFO, "spotweld"):
        expected = compiled(*inputs)
    assert "2 kernels" in caplog.text
    with torch.profiler.profile() as profile:
        assert compiled(*inputs).equal(expected)
    names = [event.name for event in profile.events() if event.name.startswith("spotweld::")]
    kernels = spotweld.explain(layer_with_call, *inputs).kernels
    assert names == [f"spotweld::{kernel.name}" for kernel in kernels]
    assert names[0] == "spotweld::add_gelu"


def test_the_disk_cache_hides_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("SPOTWELD_CACHE_DIR", str(tmp_path))
    inputs = make_layer_inputs()
    assert len(spotweld.explain(layer, *inputs).kernels) == 2 and not any(tmp_path.iterdir())
    torch.compile(layer, backend="spotweld")(*inputs)
    assert any(tmp_path.iterdir()) and len(spotweld.explain(layer, *inputs).kernels) == 2
