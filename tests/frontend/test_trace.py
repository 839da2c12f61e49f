"""spotweld.trace: results, mutation, and each behaviour that tracing must reject."""

import collections
import contextlib
import dataclasses
import functools
import gc
import itertools
import queue
import random
import time
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from agreement import assert_agrees, assert_identical, copy_inputs, get_fallback_ops, record_graphs
from concurrent_mutation import mutate_concurrently, mutate_during_compile
from torch import nn
from torch.testing import assert_close

import spotweld
from spotweld import TraceError

Pair = collections.namedtuple("Pair", "left right")
total = torch.zeros(3)


def trace_and_check(function, *args, library=""):
    before = copy_inputs(args)
    with record_graphs() as graphs:
        program = spotweld.trace(function, *args)
    assert_close(args, before, rtol=0, atol=0)
    for _ in range(2):
        assert_agrees(program, function, args)
    assert get_fallback_ops(graphs) == set(library.split())
    return program


FUNCTIONS = {
    "pointwise": lambda x, y: F.gelu(x + y),
    "rows": lambda x, y: F.layer_norm(x @ y.t(), (4,)).softmax(-1),
    "literals": lambda x, y: x[[2, 0]] * torch.tensor([1.0, 2, 3, 4, 5]) + torch.arange(5),
    "NumPy literals": lambda x, y: x + torch.from_numpy(np.arange(5.0)),
    "a seeded NumPy generator": lambda x, y: x * np.random.default_rng(1).random(),
    "views": lambda x, y: (x.t(), y, (x + 1)[1:]),
    "in place": lambda x, y: x.mul_(2).add_(y),
    "a view of what it modifies": lambda x, y: x.add_(y)[1],
    "a slice in place": lambda x, y: x[1:].copy_(x[:-1] + y[1:]) * 2,
    "a temporary in place": lambda x, y: (x * 2).t().contiguous().t().add_(y).relu_(),
    "out": lambda x, y: torch.add(x, 1, out=y),
    "autograd inside": lambda x, y: torch.func.grad(lambda v: (v.sin() * y).sum())(x),
    "nothing": lambda x, y: None,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_strides_aliases_and_mutation_are_eagers(name):
    trace_and_check(FUNCTIONS[name], torch.rand(4, 5), torch.randn(4, 5))


def test_a_promoted_operand_gives_eagers_strides():
    mask = torch.rand(5, 3, 2).permute(1, 2, 0)[None] > 0.5
    small, wide = torch.ones(1, 3, 1, 1, dtype=torch.uint8), torch.ones(1, 1, 2, 1).int()
    trace_and_check(torch.where, mask, small, wide)


def test_nested_arguments_and_results():
    def function(state, pair, scale):
        state["sum"] += pair.left
        state["rows"][1].mul_(scale)
        return {"both": [Pair(pair.right + 1, 3), None], "best": pair.left.max(0)}, "done"

    state = {"sum": torch.zeros(3), "rows": [torch.ones(2), torch.ones(2)]}
    args = state, Pair(torch.rand(3), torch.rand(3)), 2.5
    result, word = trace_and_check(function, *args)(*args)
    assert word == "done" and result["both"][0].right == 3 and result["both"][1] is None
    assert result["best"].indices == args[1].left.argmax()


def test_a_modified_argument_is_returned_itself_with_a_new_version():
    x, weight = torch.ones(3), torch.ones(3, requires_grad=True)
    program, product = spotweld.trace(lambda x: x.add_(1), x), (x * weight).sum()
    assert program(x) is x
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_random_numbers_are_eagers_and_tracing_draws_none():
    state = torch.get_rng_state()
    program = spotweld.trace(lambda x: F.dropout(x, 0.3) + torch.rand_like(x), torch.ones(99))
    assert torch.get_rng_state().equal(state)
    actual = program(torch.ones(99))
    torch.set_rng_state(state)
    assert_identical(actual, F.dropout(torch.ones(99), 0.3) + torch.rand(99))


@pytest.mark.parametrize(
    "draw",
    [
        lambda generator: torch.rand(5, generator=generator),
        lambda generator: torch.empty(5).normal_(generator=generator),
        lambda generator: torch.empty(9000).bernoulli_(0.5, generator=generator),
        lambda generator: torch.bernoulli(torch.ones(50), 0.5, generator=generator),
        lambda generator: torch.bernoulli(torch.full((50,), 0.5), generator=generator),
        lambda generator: torch.empty(5).exponential_(generator=generator),
        lambda generator: torch.empty(5).cauchy_(generator=generator),
        lambda generator: torch.empty(5).geometric_(0.3, generator=generator),
        lambda generator: torch.empty(5).log_normal_(generator=generator),
        lambda generator: torch.randperm(50, generator=generator),
        lambda generator: torch.ones(50).multinomial(3, generator=generator),
    ],
)
def test_a_generator_is_held_by_reference(draw):
    actual_generator, expected_generator = (
        torch.Generator().manual_seed(1),
        torch.Generator().manual_seed(1),
    )
    program = spotweld.trace(lambda: draw(actual_generator))
    for _ in range(2):
        assert_identical(program(), draw(expected_generator))


def test_tensors_are_held_by_reference_and_python_values_are_frozen():
    state = types.SimpleNamespace(sum=torch.zeros(3), weight=torch.ones(3), scale=2)

    def function(x):
        state.sum += x * state.weight * state.scale
        return state.weight

    held, program = state.sum, spotweld.trace(function, torch.ones(3))
    assert state.sum is held and held._version == 0 and not held.any()
    state.weight.mul_(3)
    state.scale = 100
    assert program(torch.ones(3)) is state.weight
    assert held.tolist() == [6, 6, 6]


def test_a_module_updates_its_buffers_and_its_training_flag_is_checked():
    traced_model, eager_model = (nn.Sequential(nn.BatchNorm1d(3), nn.ReLU()) for _ in range(2))
    x = torch.randn(5, 3)
    program = spotweld.trace(lambda x: traced_model(x), x)
    assert traced_model[0].num_batches_tracked == 0
    with torch.no_grad():
        assert_close(program(x), eager_model(x))
        assert_close(traced_model.state_dict(), eager_model.state_dict())
        traced_model[0].eval()
        with pytest.raises(TraceError, match="training flag of a BatchNorm1d"):
            program(x)


def test_an_optimizer_step_reads_each_new_gradient():
    actual, expected = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))
    actual.grad = torch.zeros(4)
    step = spotweld.trace(torch.optim.SGD([actual], lr=0.1, weight_decay=0.5).step)
    for _ in range(3):
        actual.grad = expected.grad = torch.randn(4)
        step()
        torch.optim.SGD([expected], lr=0.1, weight_decay=0.5).step()
    assert_close(actual, expected)
    actual.grad = None
    with pytest.raises(TraceError, match="the grad of"):
        step()


@pytest.mark.parametrize("traced_overlapping", [False, True])
def test_overlapping_arguments(traced_overlapping):
    def function(a, b):
        a.mul_(2)
        return a + b

    x = torch.arange(8.0)
    program = spotweld.trace(function, x[:4], x[:4] if traced_overlapping else x[4:])
    for start in (4, 0, 2, 4):
        actual_input, expected_input = x.clone(), x.clone()
        actual, expected = (
            f(t[:4], t[start : start + 4])
            for f, t in [(program, actual_input), (function, expected_input)]
        )
        assert_close((actual, actual_input), (expected, expected_input))
    same = torch.ones(4)
    assert program(same, same).tolist() == [4] * 4


@dataclasses.dataclass
class Box:
    content: torch.Tensor


class Counter:
    calls = 0

    def count(self):
        Counter.calls += 1


def add_to_global(x):
    global total
    total = total + x


@functools.cache
def ramp(length):
    return torch.arange(length) * 2.0


def make_rejected_functions(state):
    """Maps error patterns to functions of a tensor and a one-tensor list, which use `state`."""
    rebind, seen = setattr, state.seen
    return {
        "control flow": lambda x, _: x if x.sum() > 0 else -x,
        "control flow that": lambda x, _: x if state.weight[0] else -x,
        "through item": lambda x, _: x * x.sum().item(),
        "through tolist": lambda x, _: x * state.weight.tolist()[0],
        "through numpy": lambda x, _: x.numpy(),
        "through __array__": lambda x, _: np.asarray(state.weight),
        "through __float__": lambda x, _: x * float(x[0]),
        "size that depends": lambda x, _: x[x > 0],
        "reads tensor data": lambda x, _: x[: x.argmax()],
        "attribute 'weight' of a SimpleNamespace": lambda x, _: rebind(state, "weight", x + 1),
        "attribute 'fresh'": lambda x, _: rebind(state, "fresh", 1),
        "attribute 'running_mean' of a BatchNorm1d": lambda x, _: rebind(
            state.norm, "running_mean", x
        ),
        "attribute 'calls'": lambda x, _: Counter().count(),
        "attribute 'data'": lambda x, _: rebind(state.weight, "data", x),
        "global variable 'total'": lambda x, _: add_to_global(x),
        "entry 0 of a list": lambda x, rows: rows.__setitem__(0, x + 1),
        "entry 1 of a list": lambda x, _: seen.append(x),
        "Python's random": lambda x, _: x * random.random(),
        "NumPy's random": lambda x, _: x * np.random.rand(),
        "NumPy's random generator": lambda x, _: x * state.generator.random(),
        "a new random": lambda x, _: x * np.random.default_rng().random(),
        "a new random generator": lambda x, _: x * random.Random().random(),
        "makes a torch.Generator": lambda x, _: torch.rand(1, generator=torch.Generator()),
        "as fork_rng does": lambda x, _: torch.random.fork_rng(devices=[])(torch.rand_like)(x),
        "seeds a random generator": lambda x, _: state.torch_generator.manual_seed(3),
        "advances an iterator": lambda x, _: x + next(state.numbers),
        r"iterator \(a generator": lambda x, _: x + sum(state.squares),
        "attribute 'uses' of a function": lambda x, _: rebind(add_to_global, "uses", 1),
        "attribute 'uses' of a Tensor": lambda x, _: rebind(state.weight, "uses", 1),
        "attribute 'uses' of an input": lambda x, _: rebind(x, "uses", 1),
        "caches ramp by a tensor": lambda x, _: ramp(x),
        "something else on each call": lambda x, _: x * time.perf_counter_ns(),
        "seeds a random": lambda x, _: torch.manual_seed(0),
        "modifies a NumPy array": lambda x, _: state.array.fill(2),
        "a NumPy array, which": lambda x, _: torch.from_numpy(state.array).add_(x[0]),
        "shape, strides or storage": lambda x, _: state.weight.unsqueeze_(0),
        "accumulates into": lambda x, _: state.norm.weight.sum().backward(),
        "switched on or off": lambda x, _: torch.set_grad_enabled(False),
        "inside a Box": lambda x, _: Box(x + 1),
    }


@pytest.mark.parametrize("cause", make_rejected_functions(types.SimpleNamespace(seen=[])))
def test_tracing_names_what_it_refuses_and_changes_nothing(cause):
    state = types.SimpleNamespace(weight=torch.ones(3), seen=[0], norm=nn.BatchNorm1d(3))
    state.generator, state.array, rows = np.random.default_rng(0), np.zeros(2), [torch.ones(3)]
    state.numbers, state.squares = itertools.count(), (value**2 for value in range(3))
    state.torch_generator = torch.Generator()

    def capture_state():
        objects = [*vars(state).values(), *state.norm.buffers(), *rows, total, *state.seen]
        generators = [
            random.getstate(),
            np.random.get_state()[1:3],
            state.generator.bit_generator.state,
        ]
        values = [state.weight, state.array, state.norm.weight.grad, Counter.calls]
        values += [vars(state.weight), vars(add_to_global), state.torch_generator.initial_seed()]
        return [*map(id, objects)], repr([generators, values]), torch.get_rng_state().tolist()

    before = capture_state()
    with pytest.raises(TraceError, match=cause):
        spotweld.trace(make_rejected_functions(state)[cause], torch.ones(3), rows)
    assert capture_state() == before and torch.is_grad_enabled()
    assert next(state.numbers) == 0 and list(state.squares) == [0, 1, 4]


def test_a_refusal_that_the_function_catches_still_counts():
    def function(x, draw):
        with contextlib.suppress(Exception):
            draw()
        return x

    for draw in (random.random, np.random.rand, itertools.count().__next__):
        with pytest.raises(TraceError, match="a traced call would not do"):
            spotweld.trace(function, torch.ones(1), draw)


def test_a_queue_is_neither_emptied_nor_filled():
    batches = queue.Queue()
    batches.put(torch.rand(2))
    for function in (lambda x: x + batches.get(), batches.put):
        with pytest.raises(TraceError, match="uses a queue"):
            spotweld.trace(function, torch.ones(2))
    assert batches.qsize() == 1


def test_a_module_made_in_inference_mode_is_rehearsed_too():
    with torch.inference_mode():
        layer, seen = nn.Linear(3, 3), []
        with pytest.raises(TraceError, match="entry 0 of a list"):
            spotweld.trace(lambda x: seen.append(layer(x)), torch.ones(3))
    assert not seen


def test_a_memo_is_filled_with_real_tensors():
    class Layer:
        @functools.lru_cache(1)  # noqa: B019
        def noise(self, length):
            return torch.rand(length)

    layer = Layer()
    program = spotweld.trace(lambda x: x + ramp(2) + layer.noise(2), torch.ones(2))
    assert type(ramp(2)) is type(layer.noise(2)) is torch.Tensor
    assert_identical(program(torch.ones(2)), 1 + ramp(2) + layer.noise(2))
    with pytest.raises(TraceError, match="evicts"):
        spotweld.trace(lambda: (layer.noise(3), layer.noise(4)))


def test_a_librarys_memo_keeps_no_fake_tensor(monkeypatch):
    monkeypatch.setattr(F, "ramp", functools.cache(torch.arange), raising=False)
    gc.freeze()
    with pytest.raises(TraceError, match="Call it once before"):
        spotweld.trace(lambda x: x + F.ramp(2), torch.ones(2))
    assert type(F.ramp(2)) is torch.Tensor
    assert spotweld.trace(lambda x: x + F.ramp(2), torch.ones(2))(torch.ones(2)).tolist() == [1, 2]


def test_the_graph_comes_from_the_originals_and_not_their_copies():
    box = Box(torch.ones(1))
    scales = {id(box): 3}
    for function in (lambda x: x * scales[id(box)], lambda x: x * scales.get(id(box), 1)):
        assert spotweld.trace(function, torch.ones(1))(torch.ones(1)) == 3
    with pytest.raises(TraceError, match="attribute 'scale'"):
        spotweld.trace(lambda: setattr(box, "scale", scales[id(box)]))


@pytest.mark.parametrize("is_refused", [False, True])
def test_other_threads_keep_their_work(is_refused):
    with mutate_concurrently() as server:

        def function(x):
            server.yield_to_other_thread()
            if is_refused:
                server.jobs.append("mine")
            return x * server.weight

        with pytest.raises(TraceError) if is_refused else contextlib.nullcontext():
            assert spotweld.trace(function, torch.ones(2))(torch.ones(2)).equal(server.weight)


def test_draws_of_another_thread_during_compilation_are_not_rewound(monkeypatch):
    @torch.library.custom_op("test_trace::needs_autograds_tracing", mutates_args=())
    def copy(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    copy.register_fake(torch.empty_like)
    with mutate_concurrently() as server:
        mutate_during_compile(monkeypatch, server)
        spotweld.trace(lambda x: copy(x) + 1, torch.ones(2))


@pytest.mark.parametrize(
    "change",
    [
        lambda box: setattr(box, "content", torch.zeros(1)),
        lambda box: setattr(box.options, "scale", 3.0),
        lambda box: box.options.offsets.append(1),
        lambda box: box.options.array.fill(1),
    ],
)
def test_a_field_of_an_argument_that_changes_is_refused(change):
    def function(box):
        return box.content * box.options.scale + sum(box.options.offsets) + box.options.array[0]

    box = Box(torch.ones(1))
    box.options = types.SimpleNamespace(scale=2.0, offsets=[], array=np.zeros(1))
    program = spotweld.trace(function, box)
    box.content.add_(1)
    box.options.scale = float("2")
    assert program(box) == 4
    change(box)
    with pytest.raises(TraceError, match=r"in args\[0\], has changed"):
        program(box)


def test_an_attribute_of_a_tensor_argument_is_checked():
    x = torch.ones(1)
    x.scale = 3
    program = spotweld.trace(lambda x: x * getattr(x, "scale", 1), x)
    assert program(x) == 3
    with pytest.raises(TraceError, match=r"args\[0\].scale is None"):
        program(torch.ones(1))


@pytest.mark.parametrize(
    "replace",
    [
        lambda model: setattr(model[0], "weight", nn.Parameter(torch.ones(3, 3))),
        lambda model: model.__setitem__(0, nn.Linear(3, 3)),
    ],
)
def test_a_tensor_that_was_replaced_in_its_owner_is_refused(replace):
    model = nn.Sequential(nn.Linear(3, 3))
    with torch.no_grad():
        program = spotweld.trace(model, X)
        model.load_state_dict(nn.Sequential(nn.Linear(3, 3)).state_dict())
        assert_close(program(X), model(X))
        replace(model)
        with pytest.raises(TraceError, match="has been replaced"):
            program(X)


def test_a_variable_may_be_rebound_after_tracing():
    weight = torch.ones(3)
    program = spotweld.trace(lambda x: x * weight, X)
    weight = None
    assert program(X).equal(X)


def test_a_refusal_gives_the_users_line():
    def function(x):
        return x.item()

    with pytest.raises(TraceError, match=f"line {function.__code__.co_firstlineno + 1}"):
        spotweld.trace(function, torch.ones(1))


X = torch.ones(2, 3)
OTHER_CALLS = {
    r"shape of args\[0\]": (torch.ones(2, 4), {"y": [X]}, 0.0),
    r"stride of args\[0\]": (torch.ones(3, 2).t(), {"y": [X]}, 0.0),
    r"dtype of args\[1\]\['y'\]\[0\]": (X, {"y": [X.double()]}, 0.0),
    "device": (X.to("meta"), {"y": [X]}, 0.0),
    "layout": (X.to_sparse(), {"y": [X]}, 0.0),
    r"type of args\[0\]": (1.0, {"y": [X]}, 0.0),
    r"type of args\[1\]\['y'\]": (X, {"y": (X,)}, 0.0),
    "keys": (X, {"z": [X]}, 0.0),
    r"length of args\[1\]": (X, {"y": [X, X]}, 0.0),
    "length of args is 2": (X, {"y": [X]}),
    "is 2.0, but was 0.0": (X, {"y": [X]}, 2.0),
    "is -0.0": (X, {"y": [X]}, -0.0),
    "is 0,": (X, {"y": [X]}, 0),
}


def test_a_call_with_other_arguments_is_refused():
    program = spotweld.trace(
        lambda x, inputs, scale: x * scale + inputs["y"][0], X, {"y": [X]}, 0.0
    )
    for cause, args in OTHER_CALLS.items():
        assert program(X, {"y": [X.clone()]}, float("0")).equal(X)
        with pytest.raises(TraceError, match=cause):
            program(*args)


def test_a_closed_over_tensor_that_changes_shape_is_refused():
    weight = torch.ones(3)
    program = spotweld.trace(lambda x: x * weight, X)
    program(X)
    weight.data = torch.ones(1)
    with pytest.raises(TraceError, match="closes over"):
        program(X)


def test_a_storage_offset_that_was_read_is_checked():
    x = torch.arange(9.0)
    program = spotweld.trace(lambda t: t.as_strided((2,), (1,), t.storage_offset() + 1) * 1, x[2:5])
    assert program(x[2:5]).tolist() == [3, 4]
    with pytest.raises(TraceError, match="storage offset"):
        program(x[3:6])


@pytest.mark.parametrize("traced_with_grad", [False, True])
def test_a_gradient_that_would_be_lost_is_refused(traced_with_grad):
    layer, leaf = nn.Linear(3, 3), X.clone().requires_grad_()
    with torch.set_grad_enabled(traced_with_grad):
        programs = {X: spotweld.trace(layer, X), leaf: spotweld.trace(torch.sin, X)}
    for argument, program in programs.items():
        with torch.no_grad():
            assert not program(argument).requires_grad
        with pytest.raises(TraceError, match="gradient would be lost"):
            program(argument)
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(TraceError, match="forward-mode"):
        programs[leaf](forward_ad.make_dual(X, X))


def test_inputs_may_require_grad_where_no_gradient_flows():
    def function(weight):
        with torch.no_grad():
            weight.mul_(2)
        return weight.detach() @ weight.detach().t(), weight.argmax()

    program, weight = spotweld.trace(function, X), nn.Parameter(X.clone())
    for scale in (2, 4):
        product, _ = program(weight)
        assert not product.requires_grad and weight.equal(X * scale) and weight.is_leaf


def test_autocast_and_inference_mode():
    with torch.autocast("cpu"):
        program = trace_and_check(lambda x: (x @ x.t()).float() + 1, X)
    with pytest.raises(TraceError, match="autocast"):
        program(X)
    with torch.inference_mode():
        program = trace_and_check(lambda x: F.linear(x, x).add_(1).softmax(0), X.clone())
    assert program(X).shape == (2, 2)


def test_a_traced_function_composes_with_other_transforms():
    weight = torch.rand(3)
    inner, x = spotweld.trace(lambda x: x.sin() * weight, X[0]), torch.rand(2, 3)
    expected = x.sin() * weight
    assert_close(inner(x[0]), expected[0])
    assert_close(torch.vmap(inner)(x), expected)
    assert_close(spotweld.trace(lambda x: inner(x) + 1, X[0])(x[0]), expected[0] + 1)
    assert_close(torch.compile(lambda x: inner(x) + 1, backend="spotweld")(x[0]), expected[0] + 1)
    negated = torch.complex(x[0], -x[0]).conj().imag
    assert_close(spotweld.trace(torch.sin, x[0].repeat(2)[::2])(negated), x[0].sin())


def test_a_bad_index_raises_and_leaves_the_program_usable():
    program = spotweld.trace(lambda x, rows: x[rows] + 1, X, torch.tensor([1]))
    with pytest.raises(IndexError):
        program(X, torch.tensor([7]))
    assert program(X, torch.tensor([0])).equal(X[:1] + 1)
