"""Runs the test suite with its tensors on the GPU: python tests/cuda/on_device.py [pytest options]

This file is also the pytest plugin that moves them. It needs no installed copy of the package.
"""

import contextlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

ROOT = Path(__file__).parents[2]
# Setting this to "cpu" tries the command itself where there is no GPU.
DEVICE = os.environ.get("SPOTWELD_TEST_DEVICE", "cuda")


def copy_to_device(tree):
    """Copies whole storages, so that strides and alignment stay as they were."""

    def move(tensor):
        if tensor.layout is not torch.strided:
            return tensor.detach().to(DEVICE, copy=True).requires_grad_(tensor.requires_grad)
        storage = tensor.untyped_storage().clone().to(device=DEVICE)
        copy = torch.empty(0, dtype=tensor.dtype, device=DEVICE)
        copy.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        return copy.requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, move, tree)


def _move_agreement_checks():
    import agreement

    assert_agrees = agreement.assert_agrees

    def assert_agrees_on_device(compiled, function, args, *positional, **options):
        # Bad arguments raise here, on the CPU, where they cannot invalidate the CUDA context.
        agreement.observe(function, agreement.copy_inputs(args))
        device_args, device = copy_to_device(args), torch.device(DEVICE)
        try:
            with device:
                agreement.observe(function, agreement.copy_inputs(device_args))
        except (RuntimeError, TypeError):
            # It holds CPU tensors of its own, or eager has no such op for the device.
            device_args, device = args, contextlib.nullcontext()
        with device:
            assert_agrees(compiled, function, device_args, *positional, **options)

    agreement.assert_agrees = assert_agrees_on_device


def _move_fuzzing():
    import fuzzing

    results = fuzzing._compute_results

    def compute_results_on_device(program, function, arguments):
        device_arguments = copy_to_device(arguments)
        if not hasattr(function, "__wrapped__"):
            results(program, function, arguments)  # As above, for the function run eagerly.
        with torch.device(DEVICE):
            return results(program, function, device_arguments)

    fuzzing._compute_results = compute_results_on_device


def register_backend():
    from spotweld.frontend.backend import compile_graph_module

    if "spotweld" not in torch.compiler.list_backends():
        torch._dynamo.register_backend(compile_graph_module, name="spotweld")


def pytest_configure(config):
    register_backend()
    _move_agreement_checks()
    _move_fuzzing()
    torch.backends.cudnn.allow_tf32 = False


@pytest.hookimpl(trylast=True)
def pytest_runtest_setup(item):
    """Ends a worker that a device-side assertion has left without a GPU, so that it is replaced."""
    if torch.cuda.is_initialized() and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


def main(options):
    if DEVICE == "cuda" and not torch.cuda.is_available():
        return "PyTorch finds no GPU"
    directories = [str(ROOT / directory) for directory in ("src", "tests/helpers", "tests/cuda")]
    path = os.pathsep.join(filter(None, [*directories, os.environ.get("PYTHONPATH")]))
    settings = {"PYTHONPATH": path, "OMP_NUM_THREADS": "2", "SPOTWELD_TEST_DEVICE": DEVICE}
    workers = ["-n", "auto", "--maxprocesses=16"] if importlib.util.find_spec("xdist") else []
    command = [sys.executable, "-m", "pytest", "-p", "on_device", *workers, *options]
    return subprocess.run(command, cwd=ROOT, env=os.environ | settings).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
