"""Latency for each token of generate() at batch 1, where Python between the kernels shows."""

import copy

import torch

from benchmarks.cases.models import build_small_llama
from benchmarks.timing import time_interleaved

TOKENS = 48


def make_generator(model, backend, cache):
    model = copy.deepcopy(model)
    if backend:
        model.forward = torch.compile(model.forward, backend=backend)
    settings = {
        "max_new_tokens": TOKENS,
        "min_new_tokens": TOKENS,
        "do_sample": False,
        "use_cache": True,
    }
    return lambda prompt: model.generate(
        prompt, cache_implementation=cache, pad_token_id=0, **settings
    )


def add_options(parser):
    parser.add_argument("--backends", nargs="*", default=["inductor", "spotweld"])


def run(options):
    backends = options.backends
    torch.manual_seed(0)
    model, prompt = build_small_llama(6).eval(), torch.randint(3, 1000, (1, 12))
    for cache in ("static", "dynamic"):
        torch._dynamo.reset()
        runs = [make_generator(model, backend, cache) for backend in (None, *backends)]
        assert runs[-1](prompt).equal(runs[0](prompt)), "the tokens differ from eager's"
        times = zip(("eager", *backends), time_interleaved(runs, [prompt], seconds=3), strict=True)
        print(
            f"{cache} cache:",
            ", ".join(f"{name} {seconds / TOKENS * 1e3:.2f} ms" for name, seconds in times),
        )
