"""A Gray-Scott reaction-diffusion system: many small steps, so call overhead matters."""

import time

import torch

import spotweld


def compute_laplacian(field):
    return field.roll(1, 0) + field.roll(-1, 0) + field.roll(1, 1) + field.roll(-1, 1) - 4 * field


def step(u, v):
    reaction = u * v * v
    return (
        u + 0.16 * compute_laplacian(u) - reaction + 0.035 * (1 - u),
        v + 0.08 * compute_laplacian(v) + reaction - 0.1 * v,
    )


def run_simulation(label, advance, state):
    start = time.perf_counter()
    for _ in range(2000):
        state = advance(*state)
    print(f"{label}: {time.perf_counter() - start:.3f} s")
    return state


u, v = torch.ones(64, 64), torch.zeros(64, 64)
u[28:36, 28:36], v[28:36, 28:36] = 0.5, 0.25
expected = run_simulation("eager", step, (u, v))
result = run_simulation("Spotweld", spotweld.trace(step, u, v), (u, v))
assert all(map(torch.equal, result, expected))
print("After 2000 steps the two agree to the last bit.")
