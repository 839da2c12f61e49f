"""Keeps in the traced graph the checks of data that tracing would drop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

# Eager's `istft` raises an error for a smaller sum of squared windows.
_MIN_WINDOW_ENVELOPE = 1e-11

_LIBRARY = torch.library.Library("spotweld", "FRAGMENT")
_LIBRARY.define("keep_alive(Tensor x) -> ()")
_LIBRARY.impl("keep_alive", lambda x: None, "CompositeExplicitAutograd")
torch.library.register_vmap(
    "spotweld::keep_alive",
    lambda info, in_dims, x: (torch.ops.spotweld.keep_alive(x), None),
    lib=_LIBRARY,
)
fx.node.has_side_effect(torch.ops.spotweld.keep_alive.default)


def keep_error_check(factorize: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls an op such as `linalg_inv_ex`, whose last result is LAPACK's `info`."""
    results = factorize(*args, **kwargs)
    torch.ops.spotweld.keep_alive(results[-1])
    return results


def compute_checked_istft(
    original_istft: Callable[..., Tensor],
    spectrum: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """Call `original_istft`, and add eager's check that the windows cover every sample."""
    options = center, normalized, onesided, length, return_complex
    signal = original_istft(spectrum, n_fft, hop_length, win_length, window, *options)
    if window is None:
        if win_length is None or win_length == n_fft:
            return signal
        window = torch.ones(win_length, device=spectrum.device)
    hop_length, padding = hop_length or n_fft // 4, n_fft - window.size(0)
    squares = torch.constant_pad_nd(
        window.detach().square(), [padding // 2, padding - padding // 2]
    )
    frame_count = spectrum.size(-1)
    sample_count = n_fft + hop_length * (frame_count - 1)
    frames = squares.expand(frame_count, n_fft)
    envelope = torch.ops.aten.unfold_backward(frames, [sample_count], 0, n_fft, hop_length)
    start = n_fft // 2 if center else 0
    is_uncovered = envelope[start : start + signal.size(-1)].abs() < _MIN_WINDOW_ENVELOPE
    message = f"istft: window overlap add min is less than {_MIN_WINDOW_ENVELOPE}"
    torch.ops.aten._assert_async.msg(~is_uncovered.any(), message)
    return signal
