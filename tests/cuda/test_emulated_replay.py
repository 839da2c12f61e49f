"""Replaying as a CUDA graph changes nothing that a caller can see."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from agreement import assert_close
from assembling import trace_cuda_graph
from torch import randn

from spotweld import pipeline
from spotweld.runtime import cuda_graphs
from spotweld.runtime.cuda_graphs import compute_replay_rules, wrap_with_replay


def make_replayer(function, *args):
    """The arguments are really on the CPU, which is all that a replayer checks of their device."""
    graph = trace_cuda_graph(function, *args)
    run = wrap_with_replay(
        pipeline.compile_graph(graph).run, compute_replay_rules(graph)._replace(device="cpu")
    )
    return lambda *arguments: run(list(arguments))


def apply_layer(x, weight):
    return (x * weight).softmax(1), x.sum(0)


def test_moving_inputs_are_copied_in_and_results_out(gpu):
    inputs, weight = [randn(6, 80)[:, ::2] for _ in range(5)], randn(40)
    run = make_replayer(apply_layer, inputs[0], weight)
    results = [run(x, weight) for x in inputs]
    for x, result in zip(inputs, results, strict=True):
        torch.testing.assert_close(tuple(result), apply_layer(x, weight))
    assert gpu.replays == 4
    launches = len(gpu.launches)
    weight.mul_(2)
    assert_close(run(inputs[0], weight)[0], apply_layer(inputs[0], weight)[0])
    assert len(gpu.launches) == launches


def test_an_input_that_moves_later_is_not_read_at_its_old_address(gpu):
    x, weights = randn(6, 40), [randn(40)] * 3 + [randn(40), randn(40)]
    run = make_replayer(apply_layer, x, weights[0])
    for weight in weights:
        assert_close(run(x, weight)[0], apply_layer(x, weight)[0])
    assert gpu.replays == 4


def test_results_alias_as_they_would(gpu):
    def return_aliases(x):
        doubled = x * 2
        return x, x[1:], doubled, doubled.t()

    inputs = [randn(5, 8)[1:] for _ in range(3)]
    run = make_replayer(return_aliases, inputs[0])
    for x in inputs:
        same, view, doubled, transposed = results = run(x)
        torch.testing.assert_close(tuple(results), return_aliases(x), check_stride=True)
        assert same is x and view.data_ptr() == x[1:].data_ptr()
        assert transposed.data_ptr() == doubled.data_ptr()
    assert gpu.replays == 2


def step(state, change):
    state.add_(change)
    return (state * 2,)


def test_an_input_is_modified_once_a_call(gpu):
    states = torch.zeros(40), torch.zeros(40)
    run = make_replayer(step, states[0], randn(40))
    for state in states * 3:
        run(state, torch.ones(40))
    assert all(state.eq(3).all() for state in states) and gpu.replays == 4


def test_an_input_that_shares_memory_with_a_modified_one(gpu, caplog):
    memory, changes = torch.ones(80), [torch.ones(40) for _ in range(2)]
    run = make_replayer(step, memory[:40], changes[0])
    for change in (*changes, memory[40:], memory[40:]):
        run(memory[:40], change)
    assert memory[:40].eq(5).all() and gpu.replays == 1
    assert caplog.text.count("shares memory") == 1


def test_each_recording_has_its_own_blas_workspace(gpu):
    x, weight = randn(6, 40), randn(40)
    run = make_replayer(apply_layer, x, weight)
    for _ in range(3):
        run(x, weight)
    clear = "clearCublasWorkspaces"
    assert gpu.events == [clear, "begin capture", "end capture", clear]


def test_a_thread_records_only_after_an_ordinary_call_of_its_own(gpu):
    x, weight = randn(6, 40), randn(40)
    run = make_replayer(apply_layer, x, weight)
    run(x, weight)
    with ThreadPoolExecutor(1) as pool:
        for replays in (0, 1):
            pool.submit(run, x, weight).result()
            assert gpu.replays == replays


def test_a_failed_recording_frees_its_pool_and_is_logged_once(gpu, monkeypatch, caplog):
    def end_capture():
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(gpu, "end_capture", end_capture)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.13.0"))
    x, weight = randn(6, 40), randn(40)
    run = make_replayer(apply_layer, x, weight)
    for _ in range(4):
        assert_close(run(x, weight)[0], apply_layer(x, weight)[0])
    assert caplog.text.count("not replaying") == 1 and "not permitted" in caplog.text
    assert gpu.events.count("releasePool") == 1


def test_launches_join_a_capture_that_is_under_way(gpu, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "get_replay_stream", lambda device: None)
    x, weight = randn(6, 40), randn(40)
    run = make_replayer(apply_layer, x, weight)
    for _ in range(3):
        run(x, weight)
    assert not gpu.replays


def apply_attention(x, dropout):
    heads = [x[None, None]] * 3
    return torch.ops.aten._scaled_dot_product_efficient_attention(*heads, None, True, dropout)[0]


@pytest.mark.parametrize(
    ("function", "on_host", "words"),
    [
        (lambda x, y: (x @ x).relu() * y, (), ""),
        (lambda x, y: x * y, (1,), "tensors on cpu and cuda:0"),
        (lambda x, y: x.nonzero() + 1, (), "nonzero"),
        (lambda x, y: x.inverse() * y, (), "may wait for the device"),
        (lambda x, y: x.histc(4) * y, (), "may wait for the device"),
        (lambda x, y: x.index_put([x > 0], x[0] * y), (), "index_put.default may wait"),
        (lambda x, y: x.sort().values * torch.rand_like(x), (), ""),
        (lambda x, y: apply_attention(x, 0.0) * y, (), ""),
        (lambda x, y: apply_attention(x, 0.1) * y, (), "has dropout"),
    ],
)
def test_obstacles(function, on_host, words):
    graph = trace_cuda_graph(function, randn(8, 8), randn(()), on_host=on_host)
    obstacle = compute_replay_rules(graph).obstacle
    assert words in obstacle and bool(words) == bool(obstacle)
