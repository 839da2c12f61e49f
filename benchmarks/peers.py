"""Spotweld beside NumPy on a float64 stencil, and beside jax.jit (`pip install jax`)."""

import functools

import jax
import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.timing import time_interleaved


def jacobi(u):
    return 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


KERNELS = {
    "bias and gelu": (
        lambda x: F.gelu(x + x[0], approximate="tanh"),
        lambda x: jax.nn.gelu(x + x[0]),
    ),
    "softmax": (lambda x: (x * 0.125).softmax(-1), lambda x: jax.nn.softmax(x * 0.125)),
    "layer norm": (lambda x: F.layer_norm(x, x.shape[1:]), jax.nn.standardize),
    "stencil": (jacobi, jacobi),
}


def compare(name, runs):
    first, *others = (np.asarray(run()) for run in runs.values())
    for result in others:
        np.testing.assert_allclose(result, first, rtol=1e-4, atol=1e-4)
    times = zip(runs, time_interleaved(list(runs.values()), seconds=1), strict=True)
    print(
        f"{name:16}", ", ".join(f"{library} {seconds * 1e6:.0f} us" for library, seconds in times)
    )


def call_and_wait(function, argument):
    return function(argument).block_until_ready()


def run(options):
    grid = np.random.default_rng(0).standard_normal((700, 700))
    compiled = {name: torch.compile(jacobi, backend=name) for name in ("inductor", "spotweld")}
    compare(
        "NumPy stencil",
        {name: functools.partial(run, grid) for name, run in {"numpy": jacobi, **compiled}.items()},
    )
    x = torch.randn(512, 1024)
    for name, (in_torch, in_jax) in KERNELS.items():
        run_jax = functools.partial(call_and_wait, jax.jit(in_jax), jax.numpy.asarray(x.numpy()))
        compare(
            name,
            {
                "jax": run_jax,
                "spotweld": functools.partial(
                    torch.compile(in_torch, backend="spotweld", dynamic=False), x
                ),
            },
        )
