"""Launches of consecutive kernels, and the memory plan."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from agreement import assert_agrees, check
from observation import list_kernels, record_compilations

from spotweld.kernel.regions import get_trip_count
from spotweld.program.liveness import get_byte_size
from spotweld.program.steps import Alias, Allocate, Launch
from spotweld.runtime import arenas
from spotweld.runtime.program import Program
from spotweld.torch_internals.native import find_tensor_handle_offset


def layers(x, scales):
    """Every layer needs separate kernels, and intermediates between them."""
    for scale in scales:
        x = (x.softmax(0) * scale).softmax(1).flip(0).cumsum(1).t().sin().contiguous()
    return x


def compile_to_steps(function, *args, **settings):
    with record_compilations() as seen:
        compiled = check(function, *args, **settings)
    return compiled, seen[0].program


def filter_steps(steps, kind):
    return [step for step in steps if isinstance(step, kind)]


def test_kernels_in_a_row_are_one_call_that_allocates_only_its_result():
    x, scales = torch.randn(200, 200), torch.randn(4, 200)
    compiled, steps = compile_to_steps(layers, x, scales)
    (launch,) = filter_steps(steps, Launch)
    assert len(launch.kernels) >= 8
    assert len(filter_steps(steps, Allocate)) == 1 and not filter_steps(steps, Alias)
    assert launch.arena.count < 1.5 * x.nbytes
    first = compiled(x, scales)
    snapshot = first.clone()
    compiled(-x, scales)
    assert first.equal(snapshot)


def test_threads_that_call_at_once_get_the_bits_of_one_thread():
    inputs, scales = list(torch.randn(3, 250, 250)), torch.randn(4, 250)
    compiled, threads = check(layers, inputs[0], scales), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = [compiled(x, scales) for x in inputs]
        for count in (2, 9):
            torch.set_num_threads(count)
            with ThreadPoolExecutor(3) as callers:
                results = callers.map(lambda x: compiled(x, scales), inputs * 10)
                assert all(map(torch.equal, results, expected * 10))
    finally:
        torch.set_num_threads(threads)


def test_one_plan_serves_sizes_that_vary():
    def function(x, scale):
        return layers(x, [scale.sum(), scale.mean()])

    compiled, steps = compile_to_steps(function, torch.randn(40, 50), torch.randn(7), dynamic=True)
    assert len(filter_steps(steps, Launch)) == 1
    for shape in [(2, 3), (301, 2), (3, 400), (350, 333)]:
        assert_agrees(compiled, function, [torch.randn(shape), torch.randn(9)])


def test_buffers_that_are_live_together_never_overlap():
    def function(x, scales):
        parts = [layers(x[:size, :size], scales[:, :size]) for size in (150, 40, 90)]
        return [(part + parts[0][: len(part), : len(part)].t()).softmax(0) for part in parts]

    _, steps = compile_to_steps(function, torch.randn(150, 150), torch.randn(2, 150))
    (launch,) = filter_steps(steps, Launch)
    assert launch.arena
    for kernel in launch.kernels:
        spans = {
            (offset, offset + get_byte_size(buffer.tensor or buffer))
            for buffer in kernel.buffers
            for base, offset in [launch.locations[buffer]]
            if base is launch.arena
        }
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(sorted(spans)))
        assert all(end <= launch.arena.count for _, end in spans)


def measure_peak_bytes(step):
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [
        event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"
    ]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


@pytest.mark.parametrize("trains", [False, True])
def test_peak_memory_is_no_higher_than_eagers(trains):
    x = torch.randn(400, 400)
    weights = [torch.randn(400, 400, requires_grad=trains) for _ in range(4)]

    def step(function):
        result = function(x, weights)
        return torch.autograd.grad(result.sum(), weights) if trains else result

    compiled = torch.compile(layers, backend="spotweld")
    step(compiled)
    assert (
        x.nbytes
        < measure_peak_bytes(lambda: step(compiled))
        <= measure_peak_bytes(lambda: step(layers))
    )


def test_a_backward_pass_frees_what_was_saved_as_it_goes():
    weights = [torch.randn(400, 400, requires_grad=True) for _ in range(3)]
    with record_compilations() as seen:
        torch.compile(layers, backend="spotweld")(torch.randn(400, 400), weights).sum().backward()
    forward, backward = (len(filter_steps(compilation.program, Launch)) for compilation in seen)
    assert forward == 1 and backward >= len(weights)


def test_a_large_result_lends_its_memory_until_it_is_written():
    def function(x, scales):
        return layers(x, scales).sum(0)[None, None, :] + torch.arange(8.0)[:, None, None] * x[:, :1]

    x = torch.randn(192, 192)
    _, steps = compile_to_steps(function, x, torch.randn(2, 192))
    (launch,), (result,) = filter_steps(steps, Launch), filter_steps(steps, Allocate)
    offsets = {offset for base, offset in launch.locations.values() if base is result.tensor}
    assert len(offsets) > 1
    assert launch.arena.count < x.nbytes


def test_an_arena_is_kept_unless_it_is_in_use_or_huge():
    first = arenas.borrow_arena(1000)
    borrowed = []
    thread = threading.Thread(target=lambda: borrowed.append(arenas.borrow_arena(1000)))
    thread.start()
    thread.join()
    assert borrowed[0][0] is not first[0]
    arenas.return_arena(*first)
    assert arenas.borrow_arena(10)[0] is first[0]
    arenas.return_arena(*first)
    huge = arenas.borrow_arena(arenas.MAX_RETAINED_BYTES + 1)
    assert huge[1] % arenas.ALIGNMENT == 0
    assert huge[1] + arenas.MAX_RETAINED_BYTES < huge[0].ctypes.data + len(huge[0])
    arenas.return_arena(*huge)
    assert arenas.borrow_arena(10)[0] is not huge[0]


def test_addresses_are_read_natively_and_a_subclass_is_asked_for_its_own(monkeypatch):
    class Subclass(torch.Tensor):
        pass

    assert find_tensor_handle_offset() is not None
    x, weight = torch.randn(9)[2:], torch.nn.Parameter(torch.randn(7), requires_grad=False)
    with record_compilations() as seen:
        check(torch.mul, x, weight)
    run, queried_types, data_ptr = Program(seen[0].compiled_module).run, [], torch.Tensor.data_ptr
    monkeypatch.setattr(
        torch.Tensor, "data_ptr", lambda t: queried_types.append(type(t)) or data_ptr(t)
    )
    assert run([x, weight])[0].equal(x * weight) and not queried_types
    assert run([x.as_subclass(Subclass), weight])[0].equal(x * weight) and Subclass in queried_types


LONG_ROWS = {
    "sum": lambda x: x.sum(1),
    "softmax": lambda x: x.softmax(1),
    "narrow softmax": lambda x: x.bfloat16().softmax(1),
    "layer norm": lambda x: torch.nn.functional.layer_norm(x, x.shape[1:]),
    "in place": lambda x: x.copy_(x.exp() / x.exp().sum(1, keepdim=True)),
}


@pytest.mark.parametrize("name", LONG_ROWS)
def test_eight_long_rows_come_in_enough_pieces_for_64_threads(name):
    x, threads = torch.randn(8, 100_003), torch.get_num_threads()
    with record_compilations() as seen:
        compiled = check(LONG_ROWS[name], x.clone())
    regions = [region for kernel in list_kernels(seen) for region in kernel.regions]
    large = [region for region in regions if region.estimate_work() > x.numel()]
    assert large and all(get_trip_count(region.outer) >= 64 for region in large)
    expected = compiled(x.clone())
    try:
        torch.set_num_threads(64)
        assert compiled(x.clone()).equal(expected)
    finally:
        torch.set_num_threads(threads)
