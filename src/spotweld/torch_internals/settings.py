"""The global state that tracing can read, found from where PyTorch keeps state.

A list of the settings known to matter would miss some, and every one that a later PyTorch adds.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils._config_module import _UNSET_SENTINEL

from spotweld.torch_internals.dispatch import get_saved_tensor_hooks

_CONFIGURATIONS = (
    "torch._dynamo.config",
    "torch._functorch.config",
    "torch._inductor.config",
    "torch.compiler.config",
    "torch.fx.experimental._config",
)
# Where files go and what is logged change no code, and differ between a build and its use.
_IGNORED_SETTINGS = re.compile(
    r"(^|[._])(dir|home|logs?|trace|verbose|threads?)($|[._])", re.IGNORECASE
)


def get_global_settings() -> dict[str, Any]:
    """Returns the settings by name. A value is callable if it is user code that tracing runs."""
    from torch._dynamo import compiled_autograd

    settings = {
        # What Dynamo guards on, which has the autocast state of every kind of device.
        **json.loads(torch._C._dynamo.guards.GlobalStateGuard().__getstate__()),  # type: ignore[arg-type]
        **{name: _try_getter(getter) for name, getter in _find_native_getters().items()},
        **dict(_iterate_config_values()),
        **{k: v for k, v in os.environ.items() if k.startswith(("TORCH_", "PYTORCH_", "ATEN_"))},
        "default device": torch.get_default_device(),
        "inference mode": torch.is_inference_mode_enabled(),
        "forward-mode level": torch.autograd.forward_ad._current_level,
        "compiled autograd": compiled_autograd.compiled_autograd_enabled,
        "in compiled autograd": compiled_autograd.in_compiled_autograd_region,
        "hooks on saved tensors": [
            getattr(hook, "code", None) for hook in get_saved_tensor_hooks()
        ],
        "float32 products": [backend.fp32_precision for backend in _get_matmul_backends()],
        "flushing subnormals": is_flushing_subnormals(),
    }
    return {name: settings[name] for name in sorted(settings) if not _is_ignored_setting(name)}


@functools.cache
def _is_ignored_setting(name: str) -> bool:
    return _IGNORED_SETTINGS.search(name) is not None


@functools.cache
def _find_native_getters() -> dict[str, Callable[[], Any]]:
    """Returns each function in `torch._C` that reads a flag or has a matching setter."""
    names = {name.lstrip("_"): name for name in vars(torch._C)}
    settable = [name.removeprefix("set_") for name in names if name.startswith("set_")]
    getters = [names.get(f"{verb}_{setting}") for setting in settable for verb in ("get", "is")]
    getters += [name for name in names.values() if re.fullmatch("_get_.*_enabled", name)]
    return {name: getattr(torch._C, name) for name in getters if name and "autocast" not in name}


def _try_getter(getter: Callable[[], Any]) -> Any:
    """Returns `getter()`, or None if it needs arguments or raises RuntimeError."""
    with contextlib.suppress(TypeError, RuntimeError):
        return getter()


def _get_matmul_backends() -> tuple[Any, ...]:
    backends: Any = torch.backends
    return backends, backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul


def _iterate_config_values() -> Iterator[tuple[str, Any]]:
    for path in _CONFIGURATIONS:
        config = importlib.import_module(path)
        if "inductor" in path:
            # It has hundreds of settings, some with defaults that are slow to find.
            values = {
                name: getattr(config, name) for name in config._config if _is_changed(config, name)
            }
        else:
            values = config._get_dict(ignored_prefixes=["_"])
        for name, value in values.items():
            yield f"{path}.{name}", sorted(map(repr, value)) if isinstance(value, set) else value


def _is_changed(config: Any, name: str) -> bool:
    override = config._config[name].user_override
    override = override.get() if isinstance(override, ContextVar) else override
    return override is not _UNSET_SENTINEL and override != config._config[name].default


def is_flushing_subnormals() -> bool:
    return sys.float_info.min / 2 == 0


@contextlib.contextmanager
def disable_subnormal_flushing() -> Iterator[None]:
    """Disables subnormal flushing. Constants that it flushed would stay zero after it is off."""
    with contextlib.ExitStack() as stack:
        if is_flushing_subnormals() and torch.set_flush_denormal(False):
            stack.callback(torch.set_flush_denormal, True)
        yield
