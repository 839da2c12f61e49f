"""Loads a compiled graph as a function on PyTorch's tensors."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import torch

from spotweld.binaries import (
    CompiledFunction,
    CompiledModule,
    GpuKernel,
    HostCode,
    HostRun,
    TableHeader,
)
from spotweld.runtime.cpu_kernels import CpuKernels, Framework
from spotweld.runtime.platform import get_symbol_address, get_wait_functions
from spotweld.runtime.prelude import PRELUDE, PROFILED_ARENAS, as_function
from spotweld.torch_internals.devices import PROFILER_FLAG
from spotweld.torch_internals.native import find_tensor_handle_offset, load_torch_library

# Returns 0, or the words that describe a check that failed.
Launcher = Callable[..., int | bytes]
# Takes a kernel's compiled module, device, index and launcher. Returns a replacement launcher.
Wrapper = Callable[[CompiledModule, str, int, Launcher], Launcher]

_UNPROFILED = types.SimpleNamespace(**{PROFILER_FLAG: False})


class Program:
    """`run` takes a list of arguments, which it empties, and returns a list of results."""

    def __init__(self, module: CompiledModule, wrap: Wrapper | None = None):
        """With `wrap`, each kernel is launched separately, so that it can be observed."""
        self.module = module
        linker, host_code = _Linker(module, wrap), module.code.get("cpu")
        names = PRELUDE | {
            "failures": host_code.failures if isinstance(host_code, HostCode) else (),
            "checked": [None],  # The addresses and sizes that last passed the check for overlap.
            "profiler": _UNPROFILED if wrap else torch.autograd.profiler,
            "profiled": functools.cache(lambda: Program(module, _add_profiler_label).run),
            **(PROFILED_ARENAS if wrap is _add_profiler_label else {}),
        }
        constants = list(map(linker.link, module.script.constants))
        script = module.script._replace(constants=constants)
        self.run: CompiledFunction = script.define(names)


class _Linker:
    """Resolves each kernel or subprogram record among a script's constants to a function."""

    def __init__(self, module: CompiledModule, wrap: Wrapper | None):
        self._module, self._wrap = module, wrap
        self._gpu_kernels: dict[str, list[Launcher]] = {}
        for device, code in module.code.items():
            if isinstance(code, HostCode):
                self._cpu_kernels = CpuKernels(code, get_pytorch_framework())
            else:
                # What CUDA needs is imported only once a CUDA tensor is seen.
                from spotweld.runtime.cuda_kernels import load_cuda_kernels

                self._gpu_kernels[device] = [*load_cuda_kernels(device, code)]

    def link(self, constant: Any) -> Any:
        if isinstance(constant, CompiledModule):
            return as_function(Program(constant, self._wrap).run)
        if isinstance(constant, GpuKernel):
            return self._wrap_launcher(
                *constant, self._gpu_kernels[constant.device][constant.kernel_index]
            )
        return self._link_host_run(constant) if isinstance(constant, HostRun) else constant

    def _wrap_launcher(self, device: str, kernel_index: int, launch: Launcher) -> Launcher:
        return self._wrap(self._module, device, kernel_index, launch) if self._wrap else launch

    def _link_host_run(self, run: HostRun) -> Launcher:
        builtin = functools.partial(self._cpu_kernels.create_builtin, tensors=run.tensor_count)
        if not (self._wrap and run.kernels):
            return builtin([phase for phases in run.kernels.values() for phase in phases])
        kernels = [
            self._wrap_launcher("cpu", n, builtin(phases)) for n, phases in run.kernels.items()
        ]
        return lambda *arguments: next(filter(None, (kernel(*arguments) for kernel in kernels)), 0)


def _add_profiler_label(
    module: CompiledModule, device: str, kernel_index: int, launch: Launcher
) -> Launcher:
    return torch.profiler.record_function(f"spotweld::{module.names[device][kernel_index]}")(launch)


@functools.cache
def get_pytorch_framework() -> Framework:
    """Returns the hooks for PyTorch's thread pool, so that `torch.set_num_threads` applies."""
    find = functools.partial(get_symbol_address, load_torch_library())
    pool = find("torch_parallel_for"), find("torch_get_num_threads")
    header = TableHeader(*pool, *get_wait_functions())
    if (offset := find_tensor_handle_offset()) is not None:
        header = header._replace(
            read_address=find("aoti_torch_get_data_ptr"),
            tensor_type=id(torch.Tensor),
            parameter_type=id(torch.nn.Parameter),
            handle_offset=offset,
        )
    return Framework(header, operator.methodcaller("data_ptr"))
