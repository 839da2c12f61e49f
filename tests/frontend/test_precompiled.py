"""torch.compile(...).aot_compile: what it saves runs in another process, and in other versions."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_agrees, record_graphs
from torch.utils.checkpoint import checkpoint

from spotweld.frontend import cache_keys


@pytest.fixture(autouse=True)
def enabled():
    """On torch 2.11, `enable_aot_compile` is off by default."""
    with torch._dynamo.config.patch(enable_aot_compile=True):
        yield


def layer(x, weight):
    return F.gelu(x @ weight).softmax(-1)


def updating(x, weight):
    return x.mul_(2)[1:], x @ weight


def checkpointed(x, weight):
    return checkpoint(layer, x, weight, use_reentrant=False)


def make_inputs(rows=5, requires_grad=False):
    return torch.randn(rows, 4), torch.randn(4, 4, requires_grad=requires_grad)


def save(function, args, directory, **settings):
    compiled = torch.compile(function, backend="spotweld", fullgraph=True, **settings)
    precompiled = compiled.aot_compile((args, {}))
    assert_agrees(precompiled, function, args)
    precompiled.save_compiled_function(str(directory / "function.pt"))
    torch.compiler.reset()


def needs_compilation_on_load(function, args, directory):
    with record_graphs() as graphs, (directory / "function.pt").open("rb") as file:
        assert_agrees(torch.compiler.load_compiled_function(file), function, args)
    return bool(graphs)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("function", [layer, updating, checkpointed])
def test_loading_compiles_nothing(function, requires_grad, tmp_path):
    save(function, make_inputs(5, requires_grad), tmp_path)
    assert not needs_compilation_on_load(function, make_inputs(5, requires_grad), tmp_path)


def test_dynamic_sizes(tmp_path):
    save(layer, make_inputs(), tmp_path, dynamic=True)
    assert not needs_compilation_on_load(layer, make_inputs(11), tmp_path)


def test_a_second_derivative(tmp_path):
    x, weight = (tensor.double().detach().requires_grad_() for tensor in make_inputs())
    save(layer, (x, weight), tmp_path)
    with (tmp_path / "function.pt").open("rb") as file:
        assert torch.autograd.gradgradcheck(
            torch.compiler.load_compiled_function(file), (x, weight)
        )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", [layer, updating, checkpointed])
def test_another_version_compiles_the_graph_again(function, dynamic, tmp_path):
    save(function, make_inputs(), tmp_path, dynamic=dynamic)
    with mock.patch.object(cache_keys, "_SOURCE", "a later version"):
        assert needs_compilation_on_load(function, make_inputs(7 if dynamic else 5), tmp_path)


def test_other_modes_than_it_was_compiled_under_are_refused(tmp_path):
    with torch.no_grad():
        save(layer, make_inputs(5, requires_grad=True), tmp_path)
    with pytest.raises(RuntimeError, match="GuardManager check failed"):
        needs_compilation_on_load(layer, make_inputs(5, requires_grad=True), tmp_path)


def test_another_process(tmp_path):
    save(layer, make_inputs(), tmp_path)
    program = """if True:
        import sys, torch
        function = torch.compiler.load_compiled_function(open(sys.argv[1], "rb"))
        x, weight = torch.randn(5, 4), torch.randn(4, 4)
        with torch.profiler.profile() as profile:
            result = function(x, weight)
        torch.testing.assert_close(result, torch.nn.functional.gelu(x @ weight).softmax(-1))
        assert any(each.name.startswith("spotweld::") for each in profile.events())
    """
    command = [sys.executable, "-c", program, tmp_path / "function.pt"]
    subprocess.run(command, check=True, cwd=Path(__file__).parent)
