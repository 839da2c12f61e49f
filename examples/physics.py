"""A physics-informed network learns u'' = -pi^2 sin(pi x), with u = 0 at both ends.

The loss has a second derivative of the network, so each step takes a third. All are compiled.
"""

import math

import torch
from torch import nn

torch.manual_seed(0)
network = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
optimiser = torch.optim.Adam(network.parameters(), lr=0.005)
points = torch.linspace(-1, 1, 512)[:, None].requires_grad_()
exact = torch.sin(math.pi * points.detach())


@torch.compile(backend="spotweld")
def compute_solution(x):
    return (1 - x * x) * network(x)


def compute_derivative(values):
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0]


for step in range(801):
    optimiser.zero_grad()
    loss = (
        (compute_derivative(compute_derivative(compute_solution(points))) + math.pi**2 * exact)
        .square()
        .mean()
    )
    loss.backward()
    optimiser.step()
    if step % 200 == 0:
        print(f"step {step}: loss {loss.item():.5f}")

error = (compute_solution(points) - exact).abs().max()
print(f"largest error {error:.4f}")
assert error < 0.02
