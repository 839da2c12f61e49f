"""The torch.compile backend: options, failures, and programs that kernels cannot run."""

import dataclasses
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from agreement import assert_agrees, check, get_fallback_ops, record_graphs

from spotweld import pipeline
from spotweld.errors import FallbackWarning, GraphTooLargeError
from spotweld.frontend import compilation
from spotweld.frontend.importer import importing


def activation(x):
    return F.gelu(x + 1) * 2


def raise_key_error(*args, **kwargs):
    raise KeyError("broken on purpose")


def collect_fallback_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        compiled = torch.compile(activation, backend="spotweld")
        for _ in range(2):
            assert_agrees(compiled, activation, [torch.randn(9)])
    return [str(warning.message) for warning in caught if warning.category is FallbackWarning]


USERS_LINE = f"{__file__}:{activation.__code__.co_firstlineno + 1}"


def test_a_failed_lowering_leaves_that_op_to_the_library(monkeypatch):
    def find_rule(*args, find=importing.find_rule):
        rule = find(*args)
        return dataclasses.replace(rule, function=raise_key_error) if rule.name == "gelu" else rule

    monkeypatch.setattr(importing, "find_rule", find_rule)
    with record_graphs() as graphs:
        [message] = collect_fallback_warnings()
    assert f"aten.gelu.default at {USERS_LINE}" in message and "broken on purpose" in message
    assert get_fallback_ops(graphs) == {"gelu"}


@pytest.mark.parametrize(
    "stage", [(pipeline, "compile_graph"), (compilation, "correct_floor_divisions")]
)
def test_any_other_failure_leaves_the_graph_to_the_library(monkeypatch, stage):
    monkeypatch.setattr(*stage, raise_key_error)
    [message] = collect_fallback_warnings()
    assert "add" in message and USERS_LINE in message


def test_a_graph_that_is_too_large_is_an_error(monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_NODES", 3)
    with pytest.raises(Exception, match=GraphTooLargeError.__name__):
        torch.compile(activation, backend="spotweld")(torch.randn(9))


def test_modes_and_options():
    check(activation, torch.randn(9), mode="max-autotune")
    check(activation, torch.randn(9), options={"library_ops": ["gelu"]}, library="gelu")
    with pytest.raises(Exception, match=r"no option 'quick'.*library_ops"):
        check(activation, torch.randn(9), options={"quick": True})


@pytest.mark.parametrize("name", ["gelu_typo", "aten.gelu", "aten::gelu", "gelu.default", "Gelu"])
def test_a_wrong_name_in_library_ops_is_an_error(name):
    with pytest.raises(Exception, match=rf"{name}', which is not the name.*Did you mean 'gelu'"):
        check(activation, torch.randn(9), options={"library_ops": [name]})


def test_a_name_in_library_ops_that_tracing_removes_gets_a_warning():
    with pytest.warns(UserWarning, match="'linear', to no effect"):
        check(activation, torch.randn(9), options={"library_ops": ["linear", "histc"]})


def test_compiling_imports_no_inductor_code_generation():
    program = """if True:
        import sys, torch
        x = torch.ones(3, 3, requires_grad=True)
        torch.compile(lambda x: x.log_softmax(0).sin().sum(), backend="spotweld")(x).backward()
        assert not {"torch._inductor.lowering", "torch._inductor.ir"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_inference_mode():
    with torch.inference_mode():
        check(
            lambda x: F.dropout(F.linear(x, x), training=False).add_(1).softmax(0),
            torch.randn(4, 4),
        )


def test_graph_breaks():
    def function(x):
        y = x.sin()
        return y * 2 if y.sum() > 0 else y - 1

    check(function, torch.rand(9, requires_grad=True), fullgraph=False)


def test_complex_tensors():
    def function(x, angles):
        rotated = torch.view_as_complex(x * 2) * torch.polar(torch.ones_like(angles), angles).conj()
        return torch.view_as_real(rotated) + 1, rotated.conj().imag * 2, torch.fft.rfft(x).abs()

    compiled = torch.compile(function, backend="spotweld", fullgraph=True)
    assert_agrees(compiled, function, [torch.randn(5, 2, requires_grad=True), torch.randn(5)])


def test_an_input_with_the_negative_bit():
    compiled = torch.compile(lambda x: x + 1, backend="spotweld")
    x = torch.randn(5, dtype=torch.complex64).conj().imag
    torch.testing.assert_close(compiled(x), x + 1)


def test_float8_and_other_devices():
    def function(x):
        return (x * 2).to(torch.float8_e4m3fn).float() + 1

    check(function, torch.randn(9), library="_to_copy")
    assert torch.compile(activation, backend="spotweld")(torch.ones(3, device="meta")).is_meta


def test_sparse_and_quantised_tensors():
    def function(x):
        coarse = torch.quantize_per_tensor(x * 2, 0.1, 0, torch.qint8).dequantize()
        return torch.sparse.mm(x.relu().to_sparse(), coarse) + 1

    assert_agrees(torch.compile(function, backend="spotweld"), function, [torch.randn(4, 4)])


@torch.library.custom_op("tests::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    assert x.stride() == (1, 4), "a custom op sees eager's strides"
    total.add_(x)
    return total * 2


accumulate.register_fake(lambda total, x: torch.empty_like(total))


def test_a_custom_op_that_mutates():
    def function(total, x):
        before = total + 1
        return before, accumulate(total, x.t().sin()) + total

    check(function, torch.randn(4, 4), torch.randn(4, 4), library="auto_functionalized_v2")


def test_numpy_code():
    def function(u, weights):
        u[1:-1] = 0.5 * (u[2:] + u[:-2])
        return np.sum(np.exp(-u) * weights[None, :], axis=1) / np.sqrt(2)

    u, weights = np.random.default_rng(0).random((9, 13)), np.arange(13.0)
    actual_u, expected_u = u.copy(), u.copy()
    with record_graphs() as graphs:
        actual = torch.compile(function, backend="spotweld", fullgraph=True)(actual_u, weights)
    np.testing.assert_allclose(actual, function(expected_u, weights), rtol=1e-14)
    np.testing.assert_array_equal(actual_u, expected_u)
    assert graphs and not get_fallback_ops(graphs)


@pytest.mark.parametrize("cache", ["static", "dynamic"])
def test_greedy_generation_gives_eagers_tokens(cache):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 99}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 99, (2, 5))
    settings = {"min_new_tokens": 12, "max_new_tokens": 12, "cache_implementation": cache}
    expected = model.generate(prompt, do_sample=False, **settings)
    model.forward = torch.compile(model.forward, backend="spotweld")
    with record_graphs() as graphs:
        assert model.generate(prompt, do_sample=False, **settings).equal(expected)
    assert 0 < len(graphs) <= 4 and not get_fallback_ops(graphs)
