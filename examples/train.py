"""A training loop whose forward pass, backward pass and optimiser step are all compiled."""

import torch
from torch import nn

torch.manual_seed(0)
points = torch.randn(2048, 2)
labels = (points[:, 0] * points[:, 1] > 0).long()
model = nn.Sequential(
    nn.Linear(2, 64), nn.LayerNorm(64), nn.GELU(), nn.Dropout(0.05), nn.Linear(64, 2)
)
# A scheduler changes a tensor's value in place, where a new float would cause a recompile.
optimiser = torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.02))
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.99)


@torch.compile(backend="spotweld")
def compute_loss(points, labels):
    return nn.functional.cross_entropy(model(points), labels)


@torch.compile(backend="spotweld")
def update():
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()


for step in range(201):
    optimiser.zero_grad()
    loss = compute_loss(points, labels)
    loss.backward()
    update()
    scheduler.step()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

accuracy = (model.eval()(points).argmax(1) == labels).float().mean()
print(f"accuracy {accuracy:.1%}")
assert accuracy > 0.95
