"""`python -m spotweld.demo`: compiles a small language model, then saves it and loads it."""

from __future__ import annotations

import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import spotweld

VOCABULARY, WIDTH, HEADS, LAYERS, LENGTH = 256, 128, 4, 4, 32


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Any:
        query, key, value = self.project(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class LanguageModel(nn.Module):
    """A GPT on bytes. Its weights are random, so there is nothing to download."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        blocks = [Block() for _ in range(LAYERS)]
        self.layers = nn.Sequential(*blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, text: Tensor) -> Any:
        return self.layers(self.tokens(text) + self.positions).softmax(-1)


def measure_duration(action: Callable[[], Any]) -> str:
    start = time.perf_counter()
    action()
    return f"{(time.perf_counter() - start) * 1e3:.0f} ms"


def compare_with_eager(compiled: Callable[[], Any], eager: Callable[[], Tensor]) -> None:
    torch.testing.assert_close(torch.as_tensor(compiled()), eager())
    compiled_seconds, eager_seconds = (
        min(timeit.repeat(function, number=10, repeat=20)) / 10 for function in (compiled, eager)
    )
    times = f"{compiled_seconds * 1e6:.0f} us against eager's {eager_seconds * 1e6:.0f} us"
    print(
        f"  It agrees with eager, and a call takes {times}: {eager_seconds / compiled_seconds:.1f}x"
    )


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    model = LanguageModel().eval()
    text = torch.tensor([[*b"Two sheets of steel, one current"]])
    weight_count = sum(parameter.numel() for parameter in model.parameters())
    print(f"A transformer with {LAYERS} layers and {weight_count:,} weights, on {LENGTH} tokens")
    loading = measure_duration(lambda: torch.compile(torch.neg, backend="spotweld")(text))
    print(f"Loading torch.compile, once in a process: {loading}")

    compiled = torch.compile(model, backend="spotweld")
    print(f"torch.compile: the first call takes {measure_duration(lambda: compiled(text))}")
    compare_with_eager(lambda: compiled(text), lambda: model(text))

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        path, array = Path(directory) / "model.spotweld", text.numpy()
        saving = measure_duration(lambda: spotweld.save(spotweld.export(model, (text,)), path))
        print(f"spotweld.save: {path.stat().st_size / 1e6:.1f} MB for three processors in {saving}")
        starting = measure_duration(lambda: spotweld.load(path)(array))
        print(f"spotweld.load, which needs no PyTorch: the first answer takes {starting}")
        program = spotweld.load(path)
        compare_with_eager(lambda: program(array), lambda: model(text))


if __name__ == "__main__":
    main()
