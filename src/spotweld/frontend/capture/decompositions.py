"""The decompositions into other ATen ops that tracing applies, for every entry point.

Common ops have direct lowerings instead, which compile faster and round as eager does.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from spotweld.frontend.capture import formulas, resizing, sampling
from spotweld.frontend.capture.argument_checks import add_argument_checks
from spotweld.frontend.capture.draws import bernoulli_like
from spotweld.frontend.capture.effects import compute_checked_istft, keep_error_check
from spotweld.frontend.capture.strides import infer_eager_strides
from spotweld.torch_internals.dispatch import (
    get_torch_decompositions,
    get_torch_python_kernel,
    wrap_with_native_fallback,
)
from spotweld.torch_internals.patches import (
    keep_unused_random_ops,
    patch_fake_generator_arguments,
    patch_fake_results,
    patch_fake_strides,
    patch_python_kernels,
)
from spotweld.torch_internals.tensors import get_fake_mode, is_expanded

aten = torch.ops.aten

# Rare ops for which PyTorch's own decomposition gives eager's results.
_PYTORCH_DECOMPOSITIONS = """
    _chunk_cat _unsafe_masked_index_put_accumulate addr affine_grid_generator block_diag col2im
    im2col linalg_cross pixel_shuffle pixel_unshuffle renorm rot90 vdot
"""
_NEAREST = [
    pattern.format(rank)
    for pattern in ("upsample_nearest{}d", "_upsample_nearest_exact{}d")
    for rank in (1, 2, 3)
]
_TAPS = {
    "upsample_linear1d": 2,
    "upsample_bilinear2d": 2,
    "upsample_trilinear3d": 2,
    "upsample_bicubic2d": 4,
}


@functools.cache
def get_decomposition_table() -> dict[Any, Callable[..., Any]]:
    """Return the decompositions by op. One that returns NotImplemented leaves its op unchanged."""
    return add_argument_checks(_build_decompositions())


def has_decomposition(op: Any) -> bool:
    return op in _build_decompositions()


@functools.cache
def _build_decompositions() -> dict[Any, Callable[..., Any]]:
    table = get_torch_decompositions(
        [getattr(aten, name) for name in _PYTORCH_DECOMPOSITIONS.split()]
    )
    custom: dict[Any, Callable[..., Any]] = {
        aten.native_dropout: _decompose_native_dropout,
        aten.addbmm: _decompose_addbmm,
        aten.addr: functools.partial(_decompose_addr, table[aten.addr.default]),
        aten.im2col: functools.partial(_decompose_to_contiguous, table[aten.im2col.default]),
        aten.normal_functional: _decompose_normal,
        aten.rrelu_with_noise_functional: _decompose_rrelu,
        aten.mvlgamma: formulas.mvlgamma,
        aten.channel_shuffle: formulas.channel_shuffle,
        aten.grid_sampler_2d: sampling.grid_sample,
        aten.grid_sampler_3d: sampling.grid_sample,
        aten._weight_norm_interface: formulas.weight_norm,
        aten._unsafe_masked_index: formulas.masked_index,
    }
    for op in (aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter):
        custom[op] = functools.partial(_scatter_into_expanded, op.default)
    return table | {op.default: function for op, function in custom.items()}


@contextlib.contextmanager
def use_eager_semantics() -> Iterator[None]:
    """Apply the patches that make tracing preserve eager's results."""
    with (
        keep_unused_random_ops(),
        patch_fake_generator_arguments(),
        patch_python_kernels(_get_kernel_overrides()),
        patch_fake_strides(infer_eager_strides),
        patch_fake_results(_correct_bincount_dtype)
        if torch.__version__ < "2.13"
        else contextlib.nullcontext(),
    ):
        yield


@functools.cache
def _get_kernel_overrides() -> dict[Any, Callable[..., Any] | None]:
    """Return replacements for PyTorch's implicit decompositions. None leaves an op undecomposed."""
    undecomposed = ("hardshrink", "softshrink", *_NEAREST, *_TAPS)
    kernels: dict[Any, Callable[..., Any] | None] = {
        **dict.fromkeys(getattr(aten, name).default for name in undecomposed),
        aten.dropout.default: _decompose_dropout,
        aten.bernoulli_.float: _sample_bernoulli_in_place,
        # Eager's decompositions of these two ops would prevent a second derivative.
        aten.trace.default: lambda x: x.diagonal().sum(),
        aten.linalg_tensorinv.default: formulas.tensor_inverse,
        aten.istft.default: functools.partial(
            compute_checked_istft, get_torch_python_kernel(aten.istft.default)
        ),
        aten.one_hot.default: formulas.one_hot,
        aten.multi_margin_loss.default: formulas.multi_margin_loss,
        aten.multilabel_margin_loss_forward.default: formulas.multilabel_margin_loss,
    }
    kernels[aten.grid_sampler.default] = wrap_with_native_fallback(
        aten.grid_sampler.default, sampling.grid_sample
    )
    for name in ("linalg_solve", "linalg_inv", "linalg_cholesky", "linalg_lu_factor"):
        op, extended = getattr(aten, name).default, getattr(aten, f"{name}_ex").default
        factorize = functools.partial(keep_error_check, extended)
        kernels[op] = wrap_with_native_fallback(
            op, functools.partial(formulas.factorize_with_check, factorize)
        )
    for name in ("exponential", "cauchy", "geometric", "log_normal"):
        op = getattr(aten, f"{name}_").default
        kernels[op] = functools.partial(_sample_in_place, getattr(aten, name).default)
    for name in _NEAREST:
        op = getattr(aten, name)
        kernels[op.vec] = functools.partial(resizing.upsample_nearest, "exact" in name, op.default)
    for name, taps in _TAPS.items():
        op = getattr(aten, name)
        kernels[op.vec] = functools.partial(resizing.upsample_interpolated, taps, op.default)
    for op in (aten.rnn_tanh, aten.rnn_relu, aten.gru, aten.lstm):
        for form, is_packed in ((op.input, False), (op.data, True)):
            kernels[form] = functools.partial(
                formulas.decompose_rnn, get_torch_python_kernel(form), is_packed
            )
    return kernels


def _sample_in_place(random_op: Any, x: Tensor, *parameters: Any, **options: Any) -> Tensor:
    """Copy the result of the out-of-place `random_op` into `x`.

    Functionalization would call the in-place op's meta kernel, which rejects a generator.
    """
    return x.copy_(random_op(x.detach(), *parameters, **options))


def _correct_bincount_dtype(op: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """Give a weighted bincount a floating-point `result`, where torch 2.11 infers an integer."""
    weights = args[1] if op is aten.bincount.default and len(args) > 1 else None
    if weights is None:
        return result
    with get_fake_mode(result):
        return result.float() if weights.dtype is torch.float32 else result.double()


def _scatter_into_expanded(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Make an expanded `x` contiguous, or torch 2.11 traces the result with its zero strides."""
    return op(x.contiguous(), *args, **kwargs) if is_expanded(x) else NotImplemented


def _decompose_addbmm(x: Tensor, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    """Compute the sum of matmuls as one matmul over a longer reduction dimension."""
    if x.is_complex():
        return NotImplemented
    return torch.addmm(
        x, left.transpose(0, 1).flatten(1), right.flatten(0, 1), beta=beta, alpha=alpha
    )


def _decompose_addr(
    decompose: Callable[..., Tensor], x: Tensor, *vectors: Tensor, **scales: Any
) -> Any:
    """Decompose only if `x` is contiguous: eager's result has its layout, even if `beta` is 0."""
    return decompose(x, *vectors, **scales) if x.is_contiguous() else NotImplemented


def _decompose_to_contiguous(decompose: Callable[..., Tensor], *args: Any) -> Tensor:
    return decompose(*args).contiguous()


def _decompose_rrelu(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Make `x` contiguous: the functional op keeps its layout, but eager's result is contiguous."""
    if x.is_contiguous():
        return NotImplemented
    return aten.rrelu_with_noise_functional(x.contiguous(), *args, **kwargs)


def _decompose_normal(x: Tensor, mean: float = 0, std: float = 1, generator: Any = None) -> Any:
    """Handle a non-dense `x`, for which eager generates other values than for a contiguous copy."""
    copy = torch.empty_like(x)
    if not x.is_cpu or x.is_contiguous() or not copy.is_contiguous():
        return NotImplemented
    return torch.ops.spotweld.normal_with_gaps(copy, mean, std, generator)


def _sample_strided_normal(x: Tensor, mean: float, std: float, generator: Any = None) -> Tensor:
    return x.new_empty((*x.shape, 2))[..., 0].normal_(mean, std, generator=generator).contiguous()


def _decompose_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    if not train or p == 0:
        return x
    return x * 0 if p == 1 else torch.native_dropout(x, p, train)[0]


def _decompose_native_dropout(x: Tensor, p: float, train: bool | None) -> Any:
    """Decompose CPU dropout so that only the mask is sampled outside the kernel.

    On other devices the entire op is one kernel.
    """
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if x.device.type != "cpu" or not 0 < p < 1 or not x.is_floating_point():
        return NotImplemented
    keep = torch.ops.spotweld.bernoulli_like(torch.empty_like(x, dtype=torch.bool), 1 - p)
    return x * (keep.to(x.dtype) / (1 - p)), keep


def _sample_bernoulli_in_place(x: Tensor, p: float = 0.5, generator: Any = None) -> Tensor:
    return x.copy_(torch.ops.spotweld.bernoulli_like(torch.empty_like(x), p, generator))


def _define_random_op(name: str, parameters: str, kernel: Callable[..., Tensor]) -> None:
    schema = f"{name}(Tensor x, {parameters}, Generator? generator=None) -> Tensor"
    _LIBRARY.define(schema, tags=[torch.Tag.nondeterministic_seeded])
    _LIBRARY.impl(name, lambda x, *_: torch.empty_like(x), "Meta")
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")


_LIBRARY = torch.library.Library("spotweld", "FRAGMENT")
# The order of the random values depends on the layout, which aten.bernoulli does not preserve.
_define_random_op("bernoulli_like", "float p", bernoulli_like)
_define_random_op("normal_with_gaps", "float mean, float std", _sample_strided_normal)
