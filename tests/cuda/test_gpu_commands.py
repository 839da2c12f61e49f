"""The two commands that are meant for a GPU, tried on the CPU so that they keep working."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_command(command, **settings):
    command, environment = [sys.executable, *command.split()], os.environ | settings
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_the_benchmark():
    options = "--device cpu --rival eager --sizes large --only rms_norm_bf16 --seconds 0"
    lines = run_command(f"-m benchmarks gpu {options}").splitlines()
    assert any(line.startswith("rms_norm_bf16") and line.endswith("%") for line in lines)


def test_the_suite():
    tests = "tests/contract/test_faults.py::test_integer_division"
    tests += " tests/contract/test_fuzz.py::test_graphs"
    settings = {"SPOTWELD_TEST_DEVICE": "cpu", "SPOTWELD_FUZZ_GRAPHS": "5"}
    assert " passed" in run_command(f"tests/cuda/on_device.py -n0 {tests}", **settings)
