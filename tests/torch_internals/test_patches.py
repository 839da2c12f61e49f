"""Each patch of PyTorch has its effect, is undone, and costs only a fallback if it has moved."""

import contextlib
import pkgutil
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from spotweld import FallbackWarning
from spotweld.frontend import compilation
from spotweld.frontend.autograd import function
from spotweld.torch_internals import patches
from spotweld.torch_internals.tensors import detect_fake_mode


def compute_gradient(run):
    torch.manual_seed(0)
    x = torch.zeros(3, requires_grad=True)
    return torch.autograd.grad(run(x)[0].sum(), x)


def training(x):
    return F.dropout(x.sin()), x.sqrt(), x[1:]


@pytest.fixture
def targets(tmp_path, monkeypatch):
    """Maps each (path, name) patched while compiling a cached training graph to its original."""
    monkeypatch.setenv("SPOTWELD_CACHE_DIR", str(tmp_path))
    originals, wrapped = {}, patches._wrap_attribute

    def record_target(path, name, wrap):
        originals.setdefault((path, name), getattr(pkgutil.resolve_name(path), name))
        return wrapped(path, name, wrap)

    with mock.patch.object(patches, "_wrap_attribute", record_target):
        assert_close(
            compute_gradient(torch.compile(training, backend="spotweld")),
            compute_gradient(training),
        )
    return originals


def test_every_patch_is_undone(targets):
    assert len(targets) > 15
    for (path, name), original in targets.items():
        assert getattr(pkgutil.resolve_name(path), name) == original, name


def test_a_patch_whose_target_has_moved_costs_a_fallback(targets, tmp_path, monkeypatch):
    wrapped = patches._wrap_attribute
    for _, moved in targets:

        def wrap_missing_target(path, name, wrap, moved=moved):
            return wrapped(path, f"{name}_moved" if name == moved else name, wrap)

        torch.compiler.reset()
        monkeypatch.setenv("SPOTWELD_CACHE_DIR", str(tmp_path / moved))
        with (
            mock.patch.object(patches, "_wrap_attribute", wrap_missing_target),
            pytest.warns(FallbackWarning, match=f"has no .*{moved}_moved"),
        ):
            actual = compute_gradient(torch.compile(training, backend="spotweld"))
        assert_close(actual, compute_gradient(training))


def test_a_hook_for_the_autograd_function_that_is_never_called_costs_a_fallback(monkeypatch):
    monkeypatch.setattr(function, "patch_autograd_function", contextlib.nullcontext)
    with pytest.warns(FallbackWarning, match="in a new way"):
        actual = compute_gradient(torch.compile(training, backend="spotweld"))
    assert_close(actual, compute_gradient(training))


def test_fake_kernels_can_be_corrected():
    def get_strides(op, args, kwargs, result):
        return (1, 2) if op is torch.ops.aten.sin.default else None

    with detect_fake_mode([]):
        x = torch.empty(2, 3)
        with patches.patch_fake_strides(get_strides):
            assert (x.sin().stride(), x.cos().stride()) == ((1, 2), (3, 1))
        assert x.sin().stride() == (3, 1)


def test_fake_norms_still_round_their_statistics():
    def get_mean_dtype():
        with detect_fake_mode([]):
            x, scale = torch.empty(2, 4, dtype=torch.bfloat16), torch.empty(4)
            return torch.native_batch_norm(x, scale, None, None, None, True, 0.1, 1e-5)[1].dtype

    assert get_mean_dtype() is torch.bfloat16
    with compilation.keep_float32_statistics():
        assert get_mean_dtype() is torch.float32


def test_the_recompile_limit_can_be_lifted():
    graphs = []
    run = torch.compile(lambda x, name: x + len(name), backend=lambda m, _: graphs.append(m) or m)
    with torch._dynamo.config.patch(recompile_limit=1), patches.disable_recompile_limit():
        for name in ("a", "bb", "ccc"):
            run(torch.ones(1), name)
    assert len(graphs) == 3
