"""What native code needs from PyTorch: its shared library, and the offset of a tensor's handle."""

from __future__ import annotations

import ctypes
import sys
from pathlib import Path

import torch

from spotweld.torch_internals.tensors import use_real_tensors


def load_torch_library() -> ctypes.CDLL:
    names = {"darwin": "libtorch_cpu.dylib", "win32": "torch_cpu.dll"}
    name = names.get(sys.platform, "libtorch_cpu.so")
    return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name))


def find_tensor_handle_offset() -> int | None:
    """Returns the offset in a Python tensor of the at::Tensor, the handle of PyTorch's C API.

    It is the first field after the object's header. Returns None if this PyTorch differs.
    """
    with use_real_tensors():
        tensor = torch.empty(0, device="cpu")
    offset = object.__basicsize__
    handle = ctypes.c_void_p.from_address(id(tensor) + offset).value
    return offset if handle == getattr(tensor, "_cdata", 0) else None
