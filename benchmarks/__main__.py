"""Runs one benchmark. Each has its own --help."""

import argparse
import importlib
import sys
from pathlib import Path

# Each is a module with a function `run`, and `add_options` if it has any. Only the selected one is
# imported, because some need packages that the others do not.
COMMANDS = {
    "speed": "the fusion workloads, beside eager and Inductor",
    "wide": "every family of ops, forward and backward, beside eager",
    "products": "random matrix products, attention and convolutions, beside eager",
    "models": "cold start, warm start and speed of whole models",
    "engines": "pretrained models, compiled and saved, beside ONNX Runtime and OpenVINO",
    "chat": "the chat example and generate(), beside llama.cpp",
    "memory": "peak memory of whole models",
    "generation": "latency for each generated token",
    "quantized": "torchao's int8 and int4 weights at batch 1, beside float32",
    "planning": "time and memory of planning very large graphs",
    "promotion": "the gain from dropping NaN checks",
    "peers": "a few kernels, beside NumPy and JAX",
    "gpu": "the fusion workloads on a GPU",
}


def main():
    command_parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    commands = command_parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    selection, arguments = command_parser.parse_known_args()
    # The GPU benchmark also runs where the package is not installed.
    sys.path.append(str(Path(__file__).parents[1] / "src"))
    module = importlib.import_module(f"benchmarks.{selection.command}")
    parser = argparse.ArgumentParser(
        f"{command_parser.prog} {selection.command}", description=module.__doc__
    )
    if hasattr(module, "add_options"):
        module.add_options(parser)
    module.run(parser.parse_args(arguments))


if __name__ == "__main__":
    main()
