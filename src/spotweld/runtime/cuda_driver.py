"""The calls made to the CUDA driver, each with its status checked."""

from __future__ import annotations

import contextlib
from array import array
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from spotweld.errors import CompilerError
from spotweld.torch_internals.devices import get_current_stream

try:
    from cuda.bindings import driver
except ImportError as error:
    raise CompilerError("kernels for CUDA need a package: pip install cuda-bindings") from error


def _call_driver(function: str, *arguments: Any) -> Any:
    status, *results = getattr(driver, function)(*arguments)
    if status:
        raise _create_error(function, status)
    return results[0] if results else None


def _create_error(function: str, status: Any) -> RuntimeError:
    """Formats `status` as PyTorch does. The error may come from an earlier kernel."""
    unknown, text = driver.cuGetErrorString(status)
    description = f"code {int(status)}" if unknown else text.decode()
    return RuntimeError(f"CUDA error: {description} (reported by {function})")


class Context:
    """A device's primary context, which is the one that PyTorch uses."""

    def __init__(self, index: int):
        if torch.version.hip:
            raise CompilerError("kernels are generated for NVIDIA GPUs only")
        _call_driver("cuInit", 0)
        self._index, self._ordinal = index, _call_driver("cuDeviceGet", index)
        self._handle = _call_driver("cuDevicePrimaryCtxRetain", self._ordinal)
        self._address = int(self._handle)
        # Never unloaded: a stream or a captured graph may still refer to one.
        self._modules: dict[str, Any] = {}
        major, minor = (
            self._get_attribute(f"COMPUTE_CAPABILITY_{end}") for end in ("MAJOR", "MINOR")
        )
        self.capability = 10 * major + minor
        self.multiprocessors = self._get_attribute("MULTIPROCESSOR_COUNT")
        self.threads_per_multiprocessor = self._get_attribute("MAX_THREADS_PER_MULTIPROCESSOR")

    def _get_attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call_driver("cuDeviceGetAttribute", attribute, self._ordinal))

    @contextlib.contextmanager
    def _make_current(self) -> Iterator[None]:
        _call_driver("cuCtxPushCurrent", self._handle)
        try:
            yield
        finally:
            _call_driver("cuCtxPopCurrent")

    def load_function(self, ptx: str, name: str) -> Any:
        with self._make_current():
            if ptx not in self._modules:
                self._modules[ptx] = _call_driver("cuModuleLoadData", ptx.encode() + b"\0")
            return _call_driver("cuModuleGetFunction", self._modules[ptx], name.encode())

    def launch(
        self, function: Any, blocks: int, threads: int, shared_bytes: int, words: array[int]
    ) -> None:
        """Launches `function` on PyTorch's current stream, with `words[1:]` as its parameter."""
        status, current = driver.cuCtxGetCurrent()
        if status:
            raise _create_error("cuCtxGetCurrent", status)
        if int(current) != self._address:
            # A new thread, such as autograd's, may have no context, or that of another device.
            with self._make_current():
                return self.launch(function, blocks, threads, shared_bytes, words)
        # `words[0]` is the array of parameter pointers, which the driver reads immediately.
        pointers = words.buffer_info()[0]
        words[0] = pointers + words.itemsize
        stream = get_current_stream(self._index)
        (status,) = driver.cuLaunchKernel(
            function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, pointers, 0
        )
        if status:
            raise _create_error("cuLaunchKernel", status)


@cache
def get_context(device: str) -> Context:
    """Returns the context of `device`, a name such as "cuda:0"."""
    return Context(int(device.partition(":")[2] or 0))
