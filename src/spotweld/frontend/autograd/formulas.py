"""Eager's derivative formulas, for the ops whose formulas PyTorch replaces while it traces.

ATen treats every tensor as a subclass under a dispatch mode, and then takes a branch that reads no
data. Where eager branches on data, these formulas evaluate both branches and select one. The other
gets operands at which its derivatives are finite, so that it adds no NaN to a higher derivative.
docs/derivatives.md lists every formula that has such a branch.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from spotweld.torch_internals.autograd import SavedValues, is_subclass_in_eager
from spotweld.torch_internals.dispatch import call_native_kernel, wrap_with_native_fallback
from spotweld.torch_internals.patches import Patch, override_backward_nodes, patch_python_kernels

aten = torch.ops.aten

# The ops whose first derivative has other special values under `create_graph=True`.
_GRAD_MODE_OPS = (aten._linalg_det, aten._linalg_slogdet, aten.prod, aten.cumprod, aten.logit)


def is_grad_mode_dependent(graph: fx.Graph) -> bool:
    return any(getattr(node.target, "overloadpacket", 0) in _GRAD_MODE_OPS for node in graph.nodes)


@contextlib.contextmanager
def use_eager_formulas() -> Iterator[None]:
    """Apply these formulas to every backward pass that the current thread traces."""
    kernels: dict[Any, Callable[..., Any]] = {
        aten.cumprod_backward.default: _differentiate_cumprod,
        aten.quantile.default: _check_quantiles,
        aten.nanquantile.default: _check_quantiles,
    }
    with (
        override_backward_nodes(_NODE_FORMULAS),
        patch_python_kernels(
            {op: wrap_with_native_fallback(op, kernel) for op, kernel in kernels.items()}
        ),
    ):
        yield


def skip_svd_phase_check() -> Patch:
    """Return a patch that skips the complex SVD's gradient phase check in higher derivatives.

    The check reads data. A graph that could fail it is not compiled, and the remaining SVDs are
    inside formulas, such as that of `det`, whose results do not depend on the phase.
    """
    return patch_python_kernels({aten.allclose.default: lambda *_, **__: True})


def _differentiate_selection(saved: SavedValues, grad: Tensor, traced: Tensor) -> Tensor:
    """Select the gradient, where tracing multiplies it by a mask. Eager multiplies only on CUDA."""
    x, result = saved["self"], saved["result"]
    if x.is_cuda:
        return traced
    mask = (x == result) | (x.isnan() & result.isnan())
    return torch.where(mask, grad / mask.sum(), 0).contiguous()


def _differentiate_prod(
    saved: SavedValues, grad: Tensor, traced: Tensor, has_dim: bool = False
) -> Tensor:
    """Divide the result by each element if none is zero. Tracing always multiplies the others."""
    x, result = saved["self"].to(grad.dtype), saved["result"]
    if x.dim() == 0:
        return traced
    if has_dim and not saved["keepdim"]:
        grad, result = grad.unsqueeze(saved["dim"]), result.unsqueeze(saved["dim"])
    zero_count = (x == 0).sum()
    has_zero = zero_count > 0
    if not (has_dim or torch.is_grad_enabled()):
        traced = traced.masked_fill(zero_count > 1, 0)
    quotient = grad * (result / x.masked_fill(has_zero, 1)).conj()
    return torch.where(has_zero, traced, quotient.to(traced.dtype))


def _differentiate_cumprod(grad: Tensor, x: Tensor, dim: int, result: Tensor) -> Any:
    """Return the gradient of `cumprod`, by eager's linear-time formula where possible.

    Tracing would unroll a quadratic formula, which eager needs only for higher derivatives.
    """
    if is_subclass_in_eager(x) or x.dim() == 0 or x.size(dim) <= 1:
        return NotImplemented
    is_zero, terms = x == 0, result.conj() * grad
    if torch.is_grad_enabled():
        has_zero = is_zero.any()
        quotient = _sum_suffixes(terms, dim) / x.conj().masked_fill(has_zero, 1)
        factors = x.masked_fill(~has_zero, 1)
        unrolled = call_native_kernel(aten.cumprod_backward.default, grad, factors, dim, result)
        return torch.where(has_zero, unrolled, quotient)
    zero_count = is_zero.cumsum(dim)
    is_prefix, has_one_zero = zero_count == 0, zero_count == 1
    quotient = _sum_suffixes(terms.where(is_prefix, 0), dim) / x.conj()
    # The first zero gets the products that end before the second zero, with its own factor omitted.
    factors = x.conj().where(has_one_zero & ~is_zero, 1)
    suffix = (factors.cumprod(dim) * grad.where(has_one_zero, 0)).sum(dim, keepdim=True)
    zero_index = is_prefix.sum(dim, keepdim=True)
    prefix = result.conj().gather(dim, (zero_index - 1).clamp(min=0)).where(zero_index > 0, 1)
    return quotient.where(is_prefix, torch.where(has_one_zero & is_zero, suffix * prefix, 0))


def _check_quantiles(x: Tensor, q: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Add eager's CPU range check of `q`, and defer to the native kernel."""
    if x.is_cpu and not is_subclass_in_eager(q):
        aten._assert_async.msg(
            ((q >= 0) & (q <= 1)).all(), "quantile() needs q in the range [0, 1]"
        )
    return NotImplemented


def _sum_suffixes(terms: Tensor, dim: int) -> Tensor:
    return terms.flip(dim).cumsum(dim).flip(dim)


def _differentiate_det(saved: SavedValues, grad: Tensor, traced: Tensor) -> Tensor:
    """Under `create_graph`, solve a linear system unless the determinant is nearly zero.

    Tracing always takes the SVD, whose derivative is NaN at repeated singular values.
    """
    matrix, det = saved["A"], saved["result"]
    if not torch.is_grad_enabled() or matrix.size(-1) <= 1:
        return traced
    size, grad, det = matrix.size(-1), grad[..., None, None], det[..., None, None]
    is_singular = det.abs() < 100 * torch.finfo(det.dtype).eps
    identity = torch.eye(size, dtype=matrix.dtype, device=matrix.device)
    scaled_identity = (grad * det.conj()).squeeze(-1).expand(matrix.shape[:-1]).diag_embed()
    solution = torch.linalg.solve_ex(matrix.where(~is_singular, identity).mH, scaled_identity)[0]
    # The SVD raises on NaN, and has a finite derivative only at distinct singular values.
    distinct = identity * torch.arange(1, size + 1, device=matrix.device)
    left, values, right = torch.linalg.svd(matrix.where(is_singular, distinct))
    phase = (torch.linalg.det(left) * torch.linalg.det(right)).conj()[..., None, None]
    cofactors = values[..., None].where(identity == 0, 1).prod(-2, keepdim=True)
    adjugate = (left * (phase * grad * cofactors)) @ right
    return torch.where(is_singular, adjugate, solution)


def _check_eig_gradient(
    saved: SavedValues, _value_grad: Tensor | None, vector_grad: Tensor | None, traced: Tensor
) -> Tensor:
    """Keep eager's check that the loss does not depend on the phases of the eigenvectors."""
    if vector_grad is None or not vector_grad.is_complex():
        return traced
    phase_grad = (saved["eigenvectors"].conj() * vector_grad).sum(-2).imag.detach()
    return traced * torch.ops.spotweld.check_phase_gradient(phase_grad)  # type: ignore[no-any-return]


def _check_phase_gradient(phase_grad: Tensor) -> Tensor:
    """Return a 0-d one. The gradient is multiplied by it, so the check is not dead code."""
    if not (phase_grad.abs() <= 1e-2).all():
        raise RuntimeError(
            "linalg_eig_backward: the loss depends on the phase of a complex eigenvector, "
            "which is arbitrary, so its gradient is ill-defined"
        )
    return phase_grad.new_ones(())


_LIBRARY = torch.library.Library("spotweld", "FRAGMENT")
_LIBRARY.define("check_phase_gradient(Tensor phase_grad) -> Tensor")
_LIBRARY.impl("check_phase_gradient", lambda phase_grad: phase_grad.new_empty(()), "Meta")
_LIBRARY.impl("check_phase_gradient", _check_phase_gradient, "CompositeExplicitAutograd")

_SELECTIONS = ("MaxBackward1", "MinBackward1", "MedianBackward0", "NanmedianBackward0")
_NODE_FORMULAS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(_SELECTIONS, _differentiate_selection),
    "ProdBackward0": _differentiate_prod,
    "ProdBackward1": functools.partial(_differentiate_prod, has_dim=True),
    "LinalgDetBackward0": _differentiate_det,
    **dict.fromkeys(("LinalgEigBackward0", "LinalgEighBackward0"), _check_eig_gradient),
}
