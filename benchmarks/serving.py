"""Serves one model with one engine, in a process that imports nothing else.

    python benchmarks/serving.py ENGINE DIRECTORY

It prints a line once it has the first result, and then the seconds of each further call.
"""

import os
import sys
import time

import numpy

THREADS = len(os.sched_getaffinity(0))


def saved(directory):
    import spotweld

    return spotweld.load(f"{directory}/model.spotweld")


def onnxruntime(directory):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(f"{directory}/model.onnx", options)
    names = [model_input.name for model_input in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]


def openvino(directory):
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "CACHE_DIR": directory}
    model = openvino.Core().compile_model(f"{directory}/model.onnx", "CPU", settings)
    request = model.create_infer_request()
    return lambda *arrays: request.infer(arrays, share_inputs=True, share_outputs=True)[0]


ENGINES = {load.__name__: load for load in (saved, onnxruntime, openvino)}


def time_calls(call, seconds=0.7):
    times = []
    while sum(times) < seconds or len(times) < 3:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


if __name__ == "__main__":
    engine, directory = sys.argv[1:]
    run, (expected, *inputs) = (
        ENGINES[engine](directory),
        numpy.load(f"{directory}/arrays.npz").values(),
    )
    actual = run(*inputs)
    print(flush=True)
    assert numpy.linalg.norm(actual - expected) <= 1e-4 * numpy.linalg.norm(expected), (
        f"the result of {engine} differs from eager's"
    )
    print(*time_calls(lambda: run(*inputs)))
