"""Exports, saves and loads a module or a function."""

import platform

import torch

import spotweld
from spotweld.codegen.machine import get_host_machine

# Compiling for this processor alone takes a third of the time.
NATIVE_TARGET = "avx512" if get_host_machine().vector_bits == 512 else "avx2"
NATIVE_TARGET = "neon" if platform.machine() in ("aarch64", "arm64") else NATIVE_TARGET
HOST_TARGETS = sorted({NATIVE_TARGET, "avx2" if NATIVE_TARGET == "avx512" else NATIVE_TARGET})


class Model(torch.nn.Module):
    """Calls `function(self, x, y)`. Keywords become its submodules and buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            is_module = isinstance(part, torch.nn.Module)
            (self.add_module if is_module else self.register_buffer)(name, part)

    def forward(self, x, y):
        return self.function(self, x, y)


def save(directory, module, args, kwargs=None, targets=(NATIVE_TARGET,), **settings):
    path = directory / "model.spotweld"
    spotweld.save(torch.export.export(module, args, kwargs, **settings), path, targets=targets)
    return path


def save_and_load(*args, threads=None, **settings):
    return spotweld.load(save(*args, **settings), threads)
