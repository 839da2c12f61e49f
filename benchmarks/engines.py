"""Pretrained models, beside ONNX Runtime and OpenVINO: time for a call, and to the first answer.

It needs Linux, and the packages onnx, onnxscript, onnxruntime and openvino.
"""

import collections
import subprocess
import sys
import tempfile
import time

import numpy
import torch

import spotweld
from benchmarks import serving
from benchmarks.cases.pretrained import MODELS
from benchmarks.options import add_selection
from benchmarks.timing import format_summary

BASELINES = ("onnxruntime", "openvino")
ROUNDS = 3


def add_options(parser):
    add_selection(parser, "--only", MODELS)


def serve(engine, directory):
    """Returns the seconds from process start to `engine`'s first result, and of each later call."""
    start, command = time.perf_counter(), [sys.executable, serving.__file__, engine, directory]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        first, times = time.perf_counter() - start, process.stdout.read().split()
    assert process.returncode == 0, f"{engine} failed with status {process.returncode}"
    return first, list(map(float, times))


def measure(model, args, directory):
    """Returns two dicts by engine: the lowest quintile of call times, and the fastest start."""
    expected, exported = model(*args), torch.export.export(model, args)
    numpy.savez(f"{directory}/arrays.npz", expected.numpy(), *(tensor.numpy() for tensor in args))
    spotweld.save(exported, f"{directory}/model.spotweld")
    torch.onnx.export(exported, f=f"{directory}/model.onnx", verbose=False)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="spotweld")
    assert (compiled(*args) - expected).norm() <= 1e-4 * expected.norm(), (
        "the result differs from eager's"
    )
    calls, starts = collections.defaultdict(list), collections.defaultdict(list)
    for _ in range(ROUNDS):
        for name, function in (("eager", model), ("compiled", compiled)):
            calls[name] += serving.time_calls(lambda function=function: function(*args))
        for engine in serving.ENGINES:
            first, times = serve(engine, directory)
            starts[engine].append(first)
            calls[engine] += times
    steady = {name: sorted(times)[len(times) // 5] for name, times in calls.items()}
    return steady, {name: min(times) for name, times in starts.items()}


@torch.no_grad()
def run(options):
    ratios = collections.defaultdict(dict)
    for name in options.only:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as directory:
            figures = measure(*MODELS[name](), directory)
        for metric, seconds in zip(("call", "start"), figures, strict=True):
            print(f"{name:16}{metric:6}", *(f"{k} {1e3 * v:.1f}" for k, v in seconds.items()), "ms")
            for engine in seconds.keys() & {"compiled", "saved"}:
                ratios[metric, engine][name] = min(map(seconds.get, BASELINES)) / seconds[engine]
    for (metric, engine), model_ratios in ratios.items():
        print(f"{metric}, {engine}: {format_summary(model_ratios)}")
