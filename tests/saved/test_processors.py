"""One file on other processors, under qemu.

SPOTWELD_ARM_PYTHON is the command that scripts/emulate_arm.py prints.
"""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from saving import Model, save
from torch import nn

import spotweld
from spotweld.runtime.saved.container import read

SCRIPT = """
import sys, numpy, spotweld
program = spotweld.load(sys.argv[1] + "/model.spotweld", threads=2)
given = numpy.load(sys.argv[1] + "/given.npz")
results = [each for rows in (1, 5) for each in program(given["x"][:rows], given["y"][:rows])]
numpy.savez(sys.argv[1] + f"/{program.target}.npz", *results)
"""
ARM = os.environ.get("SPOTWELD_ARM_PYTHON", "").split()
X86 = "qemu-x86_64-static"
needs_x86 = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which(X86), reason="needs qemu-user-static on x86"
)


def network(model, images, ids):
    tokens = model.stem(images).flatten(2).mT + model.table(ids)
    heads = tokens.unflatten(2, (2, 16)).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    pooled = F.layer_norm(mixed.transpose(1, 2).flatten(2).mean(1), (32,))
    integer_result = torch._int_mm(ids.to(torch.int8), model.bytes)
    return (
        model.head(F.gelu(pooled)).softmax(1),
        integer_result,
        ids.half().sqrt().bfloat16().float(),
    )


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    # Softshrink leaves mostly zeros, for sparse tiles.
    layers = [nn.Conv2d(3, 64, 3, 2, 1), nn.Softshrink(1.0), nn.Conv2d(64, 64, 3, padding=1)]
    layers += [nn.SiLU(), nn.Conv2d(64, 32, 3, padding=1)]
    parts = {
        "stem": nn.Sequential(*layers),
        "table": nn.Embedding(99, 32),
        "head": nn.Linear(32, 300),
    }
    model = Model(network, bytes=torch.randint(-99, 99, (49, 40), dtype=torch.int8), **parts)
    x, y = torch.randn(5, 3, 14, 14), torch.randint(99, (5, 49))
    save(
        directory, model, (x, y), targets=None, dynamic_shapes=[{0: torch.export.Dim("batch")}] * 2
    )
    np.savez(directory / "given.npz", x=x.numpy(), y=y.numpy())
    with torch.no_grad():
        np.savez(
            directory / "eager.npz",
            *(output.numpy() for n in (1, 5) for output in model(x[:n], y[:n])),
        )
    return directory


def run(python, directory, script=SCRIPT):
    environment = os.environ | {"PYTHONPATH": str(Path(spotweld.__file__).parents[1])}
    # It would make NumPy use the host's instructions on the emulated processor.
    environment.pop("OPENBLAS_CORETYPE", None)
    command = [*python, "-B", "-c", script, directory]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("python", "target"),
    [
        pytest.param([X86, "-cpu", "Haswell", sys.executable], "avx2", marks=needs_x86),
        pytest.param(ARM, "neon", marks=pytest.mark.skipif(not ARM, reason="needs an Arm Python")),
    ],
)
def test_it_agrees_with_eager(python, target, model_directory):
    process = run(python, model_directory)
    assert process.returncode == 0, process.stderr
    actual_arrays, expected_arrays = (
        np.load(model_directory / f"{name}.npz").values() for name in (target, "eager")
    )
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


@needs_x86
def test_an_older_processor_gets_an_error(model_directory):
    process = run([X86, "-cpu", "Nehalem", sys.executable], model_directory)
    assert process.returncode == 1
    assert "has code for avx512, avx2, neon, and this processor runs none" in process.stderr


def test_code_with_dot_instructions_comes_first_only_where_products_can_use_them(
    model_directory, tmp_path
):
    def list_extra_features(path):
        targets = [
            target for target in read(path).description["targets"] if target["name"] == "avx512"
        ]
        return [set(target["features"]) - set(targets[-1]["features"]) for target in targets]

    save(tmp_path, nn.Linear(32, 32), (torch.randn(32, 32),), targets=["avx512"])
    assert list_extra_features(tmp_path / "model.spotweld") == [set()]
    half = nn.Linear(32, 32).bfloat16(), (torch.randn(32, 32).bfloat16(),)
    assert list_extra_features(save(tmp_path, *half, targets=["avx512"])) == [
        {"avx512bf16", "sse4a"},
        set(),
    ]
    assert list_extra_features(model_directory / "model.spotweld") == [{"avx512vnni"}, set()]


@pytest.mark.skipif(not ARM, reason="needs an Arm Python")
@pytest.mark.parametrize(("processor", "expected"), [("neoverse-n1", False), ("max", True)])
def test_bf16_is_detected_on_arm(processor, expected):
    script = "from spotweld.codegen.machine import get_host_machine as get; "
    script += "print('bf16' in get().features)"
    python = [processor if word == "neoverse-n1" else word for word in ARM]
    assert run(python, "", script).stdout.strip() == str(expected)
