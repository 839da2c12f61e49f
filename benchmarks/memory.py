"""Peak memory of a step of each model, beyond its weights, as PyTorch's allocator reports it."""

import itertools

import torch

from benchmarks.cases.models import MODELS, make_step_function, make_token_inputs


def measure_peak_megabytes(step, args):
    step(*args)
    with torch.profiler.profile(profile_memory=True) as profile:
        step(*args)
    events = [
        event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"
    ]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events)) / 2**20


def run(options):
    cases = [(name, build, None) for name, build in MODELS.items()]
    # With few tokens the gradients of the weights dominate, and with more the activations do.
    cases.append(("llama_train, 8 x 256 tokens", MODELS["llama_train"], make_token_inputs(8, 256)))
    for name, build, override_args in cases:
        torch._dynamo.reset()
        function, args = build()
        args = override_args or args
        eager, compiled = (
            measure_peak_megabytes(make_step_function(function, backend), args)
            for backend in (None, "spotweld")
        )
        ratio = compiled / eager
        print(f"{name:28} eager {eager:7.1f} MiB, Spotweld {compiled:7.1f} MiB: {ratio:.0%}")
