"""Vectorized random number generation for large tensors, with eager's generator and values."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from spotweld.codegen.cpu.routines.mt19937 import KINDS, generate_mt19937_module
from spotweld.codegen.machine import get_host_machine
from spotweld.runtime.loader import Library
from spotweld.torch_internals.generators import get_mutex_and_state_addresses, has_known_layout

aten = torch.ops.aten

# Below this sample count, eager takes about as long as the call overhead of the vectorized code.
_MIN_SAMPLE_COUNT = 4096
# The parameters with which each distribution is verified. The narrow ranges make samples round up
# to the upper bound, which some versions of PyTorch then replace.
_VERIFICATION_PARAMETERS: dict[str, list[tuple[float, ...]]] = {
    "bernoulli": [(0.7,)],
    "uniform": [(-0.3, 1.9), (2.0**52, 2.0**52 + 2), (2.0**23, 2.0**23 + 2)],
    "normal": [(0.3, 1.7)],
}
# A call releases the GIL. It has to, since other threads wait for the generator while holding it.
_SampleFunction = ctypes.CFUNCTYPE(
    None, *[ctypes.c_void_p] * 3, ctypes.c_int64, *[ctypes.c_double] * 2
)


def _fill_random(name: str, x: Tensor, parameters: tuple[float, ...], generator: Any) -> Tensor:
    """Fill the new tensor `x`, in memory order, with samples of the distribution `name`."""
    source = generator or torch.default_generator
    is_large = x.is_cpu and x.layout is torch.strided and x.numel() >= _MIN_SAMPLE_COUNT
    is_suitable = (
        is_large and _are_parameters_supported(name, x, *parameters) and source.device.type == "cpu"
    )
    if is_suitable and (sample := _get_verified_sampler(name, x.dtype)):
        sample(x, parameters, source)
        return x
    return getattr(x, f"{name}_")(*parameters, generator=generator)  # type: ignore[no-any-return]


def _are_parameters_supported(name: str, x: Tensor, first: float, second: float = 1) -> bool:
    """Return whether the parameters are supported. Otherwise eager raises or changes method."""
    if name == "normal":
        return x.is_contiguous() and second >= 0
    return 0 <= first <= 1 if name == "bernoulli" else -1e38 < first < second < 1e38


@cache
def _get_verified_sampler(name: str, dtype: torch.dtype) -> Callable[..., None] | None:
    """Return the vectorized sampler for `name`, or None unless it matches eager's values and state.

    The check is needed because builds of PyTorch differ.
    """
    kind = f"{name} {str(dtype).removeprefix('torch.')}"
    if kind not in KINDS or not has_known_layout():
        return None
    library = Library(
        get_host_machine().compile_to_object(
            generate_mt19937_module(kind, get_host_machine().features)
        ),
        ["draw"],
    )

    def sample(x: Tensor, parameters: tuple[float, ...], generator: torch.Generator) -> None:
        # The closure's reference to `library` keeps its code loaded.
        function = _SampleFunction(library.get_address("draw"))
        function(
            *get_mutex_and_state_addresses(generator),
            x.data_ptr(),
            x.numel(),
            *(*parameters, 0)[:2],
        )

    actual_generator, expected_generator = torch.Generator(), torch.Generator()
    actual, expected = torch.empty(2, 4 * _MIN_SAMPLE_COUNT + 1, dtype=dtype, device="cpu")
    for parameters in _VERIFICATION_PARAMETERS[name]:
        getattr(expected, f"{name}_")(*parameters, generator=expected_generator)
        sample(actual, parameters, actual_generator)
        if not (
            actual.equal(expected)
            and actual_generator.get_state().equal(expected_generator.get_state())
        ):
            return None
    return sample


def bernoulli_like(x: Tensor, probability: float, generator: Any = None) -> Tensor:
    mask = torch.empty_like(x, dtype=torch.bool if x.is_cpu else x.dtype)
    return _fill_random("bernoulli", mask, (probability,), generator).to(x.dtype)


def uniform(
    x: Tensor, low: float = 0, high: float = 1, generator: Any = None, **options: Any
) -> Tensor:
    return _fill_random("uniform", torch.empty_like(x, **options), (low, high), generator)


def normal(
    x: Tensor, mean: float = 0, std: float = 1, generator: Any = None, **options: Any
) -> Tensor:
    return _fill_random("normal", torch.empty_like(x, **options), (mean, std), generator)


def rand(size: Any, generator: Any = None, **options: Any) -> Tensor:
    return _fill_random("uniform", torch.empty(size, **options), (0, 1), generator)


def randn(size: Any, generator: Any = None, **options: Any) -> Tensor:
    return sample_normal(0, 1, size, generator, **options)


def sample_normal(
    mean: float, std: float, size: Any, generator: Any = None, **options: Any
) -> Tensor:
    return _fill_random("normal", torch.empty(size, **options), (mean, std), generator)


# Each function takes the arguments of its op.
VECTORIZED_RANDOM_OPS: dict[Any, Callable[..., Tensor]] = {
    aten.rand.default: rand,
    aten.rand.generator: rand,
    aten.rand_like.default: uniform,
    aten.uniform.default: uniform,
    aten.randn.default: randn,
    aten.randn.generator: randn,
    aten.randn_like.default: normal,
    aten.normal_functional.default: normal,
    aten.normal.float_float: sample_normal,
}
