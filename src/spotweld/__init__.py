"""Spotweld: a fusing tensor compiler for PyTorch."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from spotweld import hooks
from spotweld.errors import (
    CompilerError,
    ExportError,
    FallbackWarning,
    GraphTooLargeError,
    MismatchError,
    SavedProgramError,
    SaveError,
    TraceError,
)

if TYPE_CHECKING:
    from spotweld.frontend.export.exporting import export
    from spotweld.frontend.export.saving import save
    from spotweld.frontend.trace.tracing import trace
    from spotweld.report.explain import explain
    from spotweld.runtime.saved.model import load

    __version__: str

__all__ = [
    "CompilerError",
    "ExportError",
    "FallbackWarning",
    "GraphTooLargeError",
    "MismatchError",
    "SaveError",
    "SavedProgramError",
    "TraceError",
    "__version__",
    "explain",
    "export",
    "load",
    "save",
    "trace",
]

# Most import torch, which takes seconds, so each is loaded when it is first used.
_MODULES = {
    "explain": "spotweld.report.explain",
    "export": "spotweld.frontend.export.exporting",
    "load": "spotweld.runtime.saved.model",
    "save": "spotweld.frontend.export.saving",
    "trace": "spotweld.frontend.trace.tracing",
}


def _import_lazily(module: str, name: str) -> Callable[..., Any]:
    return lambda *args: getattr(importlib.import_module(module), name)(*args)


hooks.offer_repro = _import_lazily("spotweld.report.repro", "write_repro_if_enabled")
hooks.verified = _import_lazily("spotweld.report.verify", "wrap_with_verification")


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name in _MODULES:
        return getattr(importlib.import_module(_MODULES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
