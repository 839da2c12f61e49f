"""Compiles for CUDA tensors with no GPU, by tracing fake ones, and assembles with ptxas."""

import os
import re
import subprocess
import tempfile
from importlib.metadata import files
from pathlib import Path
from typing import NamedTuple

import torch
from agreement import list_tensors
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_map_only

from spotweld.frontend.capture.decompositions import get_decomposition_table
from spotweld.frontend.importer.importing import import_graph


def trace_cuda_graph(function, *args, on_host=()):
    """Returns the graph of `function` with `args` on cuda:0, except at the indices in `on_host`.

    A CPU build of PyTorch cannot trace every op on CUDA, so the device is changed afterwards.
    """

    def make_fake(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)

    with FakeTensorMode(shape_env=ShapeEnv()):
        fakes = tree_map_only(torch.Tensor, make_fake, args)
    functional = torch.func.functionalize(lambda *arguments: function(*arguments))
    module = make_fx(functional, get_decomposition_table(), tracing_mode="fake")(*fakes)
    for index, node in enumerate(module.graph.nodes):
        for example in () if index in on_host else list_tensors(node.meta.get("val")):
            example.fake_device = torch.device("cuda:0")
    return import_graph(module, True, ())


class Usage(NamedTuple):
    registers: int
    spilled_bytes: int


def run_ptxas(ptx, capability):
    """Returns the register and spill usage of each kernel in `ptx`."""
    ptxas = next(file for file in files("nvidia-cuda-nvcc") if file.name == "ptxas").locate()
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "kernels.ptx")
        source.write_text(ptx)
        command = [ptxas, "-v", f"-arch=sm_{capability}", source, "-o", os.devnull]
        process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0 and "warning" not in process.stderr, process.stderr
    report = r"Compiling entry.*?(\d+) bytes spill stores.*?Used (\d+) registers"
    matches = re.findall(report, process.stderr, re.DOTALL)
    assert len(matches) == ptx.count(".entry "), process.stderr
    return [Usage(int(registers), int(spilled)) for spilled, registers in matches]
