"""The option verify, and the scripts that reproduce a failure."""

import runpy
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_agrees
from concurrent_mutation import mutate_concurrently

import spotweld
from spotweld import pipeline
from spotweld.codegen.math import FUNCTIONS
from spotweld.report.reference import describe_mismatch

SECRET = 1234.5


def compile_with_verify(function, **settings):
    return torch.compile(function, backend="spotweld", options={"verify": True}, **settings)


@pytest.fixture
def wrong_sine(monkeypatch):
    monkeypatch.setitem(FUNCTIONS, "sin", FUNCTIONS["cos"])


@pytest.fixture
def scripts(monkeypatch, tmp_path):
    monkeypatch.setenv("SPOTWELD_REPRO_DIR", str(tmp_path / "scripts"))
    return lambda: sorted((tmp_path / "scripts").iterdir())


def noisy(x, total):
    total.add_(x.detach().sum())
    return F.dropout(x, 0.3).softmax(-1), x.argmax(1), torch.rand_like(x)


def branching(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.sin() * 2, (x,)).exp()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_right_program_behaves_as_without_it(dynamic):
    args = torch.randn(6, 40, requires_grad=True), torch.zeros(())
    assert_agrees(compile_with_verify(noisy, dynamic=dynamic), noisy, args)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_is_no_disagreement(dtype):
    model = torch.nn.TransformerEncoderLayer(32, 2, 64).to(dtype)
    # The gradient of the keys' bias is nothing but rounding error.
    (
        compile_with_verify(model)(torch.randn(16, 2, 32, dtype=dtype)).square().sum() * 1e4
    ).backward()
    compile_with_verify(lambda x: (x - x.mean(1, True)).sum(1))(
        1e3 + torch.randn(64, 999, dtype=dtype)
    )


def test_another_threads_draws_are_not_rewound():
    @torch.library.custom_op("test_verify::pause", mutates_args=())
    def pause(x: torch.Tensor) -> torch.Tensor:
        server.yield_to_other_thread()
        return x.clone()

    pause.register_fake(torch.empty_like)
    with mutate_concurrently() as server:
        compile_with_verify(lambda x: F.dropout(pause(x)) + torch.randn_like(x))(torch.ones(9))


def test_the_first_wrong_kernel_is_named(wrong_sine):
    def function(x, weight):
        y = (x + 1) @ weight
        z = (y * 2).sin().sum(0)
        return (y * z).softmax(-1) @ weight

    line = function.__code__.co_firstlineno + 2
    expected = rf"kernel 1 of this graph \(mul_sin_sum\), starting with sin at \S+:{line}\."
    with pytest.raises(spotweld.MismatchError, match=expected):
        compile_with_verify(function)(torch.randn(300, 64), torch.randn(64, 64))


def test_the_backward_pass_is_checked(wrong_sine):
    result = compile_with_verify(lambda x: x.cos())(torch.randn(9, requires_grad=True))
    with pytest.raises(spotweld.MismatchError, match="starting with sin"):
        result.sum().backward()


def test_a_wrong_mutation_is_found_before_it_happens(wrong_sine):
    def function(x):
        x.sin_()

    x = torch.zeros(9)
    with pytest.raises(spotweld.MismatchError, match=r"an input that it modifies.*with sin"):
        compile_with_verify(function)(x)
    assert not x.any()


def test_every_call_is_checked(wrong_sine):
    compiled = compile_with_verify(lambda x: torch.where(x > 0, x.sin(), x))
    x = -torch.ones(1000)
    compiled(x)
    x[777] = 2
    with pytest.raises(spotweld.MismatchError, match=r"1 of 1000 elements differ; at \[777\]"):
        compiled(x)


def test_a_fault_within_control_flow(wrong_sine):
    with pytest.raises(spotweld.MismatchError, match="library call cond"):
        compile_with_verify(branching)(torch.randn(9))


@pytest.mark.parametrize(
    ("actual", "expected"),
    [(float("nan"), 1.0), (1.0, float("nan")), (-float("inf"), float("inf")), (1.001, 1.0), (2, 3)],
)
def test_what_counts_as_a_difference(actual, expected):
    actual, expected = torch.tensor([actual]), torch.tensor([expected])
    assert describe_mismatch(actual, expected, expected.double, 1e-4)
    assert not describe_mismatch(expected, expected, expected.double, 1e-4)


def test_a_script_reproduces_it_without_the_data(scripts, monkeypatch):
    def function(x, index, mask):
        constant = torch.tensor([SECRET, SECRET + 1, SECRET + 2])
        selected = x[index].masked_fill(mask, -torch.inf).exp() + torch.zeros(3, device=x.device)
        return branching(F.dropout(selected)) / constant.abs() ** 0.01

    args = torch.full((3, 7), SECRET).t() * 1e-4, torch.tensor([5, 6]), torch.tensor(False)
    with monkeypatch.context() as patch:
        patch.setitem(FUNCTIONS, "sin", FUNCTIONS["cos"])
        with pytest.raises(spotweld.MismatchError) as raised:
            compile_with_verify(function)(*args)
        (script,) = scripts()
        with pytest.raises(spotweld.MismatchError):
            runpy.run_path(str(script))
    text = script.read_text()
    assert str(script) in str(raised.value) and "make([7, 3], [1, 7], torch.float32" in text
    assert "1234" not in text and __file__ not in text
    finished = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert "agrees" in finished.stdout, finished.stderr


@pytest.mark.parametrize("stage", ["plan_fusion", "tracing"])
def test_an_internal_error_writes_a_script(scripts, monkeypatch, stage):
    def fail(*args, **kwargs):
        raise ZeroDivisionError("injected")

    def function(x, weight):
        return F.gelu(F.linear(x, weight)).view(x.shape[0] * 2, -1)

    compiled = torch.compile(function, backend="spotweld", dynamic=True)
    with monkeypatch.context() as patch:
        if stage == "tracing":
            patch.setattr("spotweld.frontend.compilation.record_functional_graph", fail)
        else:
            patch.setattr(pipeline, stage, fail)
        with pytest.warns(spotweld.FallbackWarning, match="none of your data"):
            compiled(torch.randn(5, 4), torch.randn(6, 4))
        (script,) = scripts()
        with warnings.catch_warnings(), pytest.raises(Exception, match="injected"):
            runpy.run_path(str(script))
    runpy.run_path(str(script))


def test_nothing_is_written_unasked(wrong_sine, monkeypatch, tmp_path):
    monkeypatch.delenv("SPOTWELD_REPRO_DIR", raising=False)
    compiled = compile_with_verify(lambda x: x.sin())
    with pytest.raises(spotweld.MismatchError, match="Set SPOTWELD_REPRO_DIR"):
        compiled(torch.ones(3))
    (tmp_path / "file").touch()
    monkeypatch.setenv("SPOTWELD_REPRO_DIR", str(tmp_path / "file"))
    with pytest.raises(spotweld.MismatchError, match="No script"):
        compiled(torch.ones(3))
