"""Feed-forward layers at batch 1 with torchao's weight-only types, beside float32."""

import copy
import timeit

import torch
from torch import nn
from torchao import quantization

CONFIGURATIONS = {
    "float32": None,
    "int8": quantization.Int8WeightOnlyConfig(),
    "int4": quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32)),
}


def measure_milliseconds(function, x):
    return min(timeit.repeat(lambda: function(x), number=5, repeat=20)) * 200


@torch.no_grad()
def run(options):
    blocks = [(nn.Linear(1024, 2816), nn.GELU(), nn.Linear(2816, 1024)) for _ in range(4)]
    original = nn.Sequential(*(layer for block in blocks for layer in block))
    x = torch.randn(1, 1024)
    for name, configuration in CONFIGURATIONS.items():
        model = copy.deepcopy(original)
        if configuration:
            quantization.quantize_(model, configuration)
        compiled = torch.compile(model, backend="spotweld")
        torch.testing.assert_close(compiled(x), model(x))
        eager_ms, compiled_ms = measure_milliseconds(model, x), measure_milliseconds(compiled, x)
        print(f"{name:8} eager {eager_ms:6.2f} ms   Spotweld {compiled_ms:6.2f} ms")
