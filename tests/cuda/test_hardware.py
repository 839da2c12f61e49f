"""Tests that need a real GPU and its driver."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_agrees, assert_close, assert_identical, assert_meets_criterion
from on_device import copy_to_device
from schedule_cases import CASES

from spotweld.frontend.backend import compile_graph_module

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def compile_function(function, **settings):
    return torch.compile(function, backend=compile_graph_module, fullgraph=True, **settings)


def randn(*shape, device="cuda"):
    return torch.randn(shape, device=device)


def apply_block(x, weight):
    return F.layer_norm(F.gelu(x @ weight) + x, x.shape[-1:])


def apply_norm(x):
    return F.layer_norm(x * 2, x.shape[-1:])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_schedules(name, dynamic):
    function, make_arguments, _ = CASES[name]
    assert_agrees(
        compile_function(function, dynamic=dynamic), function, copy_to_device(make_arguments())
    )


def test_an_unaligned_view():
    x, run = randn(64 * 512 + 1)[1:].view(64, 512), compile_function(apply_norm)
    assert_identical(run(x.clone()), run(x))


def test_backward_runs_on_the_thread_of_autograd():
    args = randn(300, 256).requires_grad_(), (randn(256, 256) / 16).requires_grad_()
    assert_agrees(compile_function(apply_block), apply_block, args)


def test_a_thread_that_has_made_no_cuda_call():
    x, run = randn(64, 512), compile_function(apply_norm)
    expected = run(x)
    with ThreadPoolExecutor(1) as pool:
        assert_identical(pool.submit(run, x).result(), expected)


def test_a_side_stream():
    """The input is not ready for a long while, so a launch on any other stream would miss it."""
    x, late, run = torch.zeros(64, 512, device="cuda"), randn(64, 512), compile_function(apply_norm)
    run(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        result = run(x.copy_(late))
    torch.cuda.synchronize()
    assert_close(result, apply_norm(late))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is only one GPU")
def test_a_device_that_is_not_the_current_one():
    x = randn(64, 512, device="cuda:1")
    assert_close(compile_function(apply_norm)(x), apply_norm(x))
    assert torch.cuda.current_device() == 0


def test_a_scalar_on_the_host():
    x, run = randn(1000), compile_function(lambda x, scale: (x * scale).tanh())
    for scale in map(torch.tensor, (0.5, -3.0)):
        assert_close(run(x, scale), (x * scale).tanh())


def test_capture_by_the_caller():
    x, run, graph = randn(64, 512), compile_function(apply_norm), torch.cuda.CUDAGraph()
    run(x)
    with torch.cuda.graph(graph):
        result = run(x)
    x.normal_()
    graph.replay()
    assert_close(result, apply_norm(x))


def test_reduce_overhead(caplog):
    weight, run = (
        (randn(256, 256) / 16).requires_grad_(),
        compile_function(apply_block, mode="reduce-overhead"),
    )
    inputs = [randn(30, 256) for _ in range(5)]
    for x in inputs:
        actual, expected = run(x, weight), apply_block(x, weight)
        assert_close(actual, expected)
        gradient = torch.autograd.grad(actual, weight, x)
        assert_meets_criterion(
            gradient,
            lambda x, weight: torch.autograd.grad(apply_block(x, weight), weight, x),
            x,
            weight,
        )
    assert "not replaying" not in caplog.text


def test_replayed_random_numbers_are_eagers():
    def apply_dropout(x):
        return F.dropout(x, 0.5) + 1

    x, results = randn(1000), []
    for function in (compile_function(apply_dropout, mode="reduce-overhead"), apply_dropout):
        torch.manual_seed(0)
        results.append(torch.stack([function(x) for _ in range(4)]))
    assert_identical(*results)


def test_more_elements_than_32_bits_count():
    x = torch.zeros(2**31 + 64, dtype=torch.uint8, device="cuda")
    x[-3] = 7
    result, position = compile_function(lambda x: (x + 1, x.argmax()))(x)
    assert result[-4:].tolist() == [1, 8, 1, 1] and position == len(x) - 3


def test_a_bad_index_is_a_device_side_assertion():
    """In a process of its own, since the assertion ends all use of the GPU."""
    program = """
        import torch
        from spotweld.frontend.backend import compile_graph_module
        run = torch.compile(lambda x, rows: x[rows] + 1, backend=compile_graph_module)
        run(torch.ones(4, 8, device="cuda"), torch.tensor([1, 4], device="cuda"))
        torch.cuda.synchronize()
    """
    path = os.pathsep.join([str(Path(__file__).parents[2] / "src"), *sys.path])
    command = [sys.executable, "-c", textwrap.dedent(program)]
    process = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True)
    assert process.returncode and b"device-side assert triggered" in process.stderr
