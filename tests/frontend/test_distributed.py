"""DDP, FSDP2 and DTensor against eager, in two processes that communicate over loopback."""

import copy
import datetime
import os
import sys
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

from spotweld import FallbackWarning
from spotweld.frontend import backend

WIDTH = 520


def compile_function(function, **settings):
    return torch.compile(function, backend="spotweld", **settings)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        return x + self.norm(self.linear(x)).tanh()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, x):
        return self.blocks(x)


def run_training(model):
    """Returns the losses and parameters of `model` after three steps on per-rank data."""
    torch.manual_seed(dist.get_rank() + 1)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(model(torch.randn(5, WIDTH)).square().mean())
        losses[-1].backward()
        optimizer.step()
    parameters = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    return losses, parameters


def check_ddp(mesh):
    # Each weight fills a bucket, so Dynamo splits the graph between them.
    actual, expected = (
        nn.parallel.DistributedDataParallel(Network(), bucket_cap_mb=1) for _ in range(2)
    )
    assert_close(run_training(compile_function(actual)), run_training(expected))


def check_fsdp(mesh):
    actual, expected = Network(), Network()
    for block in actual.blocks:
        block.compile(backend="spotweld")
    for module in [*actual.blocks, actual, *expected.blocks, expected]:
        fully_shard(module, mesh=mesh)
    assert_close(run_training(actual), run_training(expected))


def check_dtensor(mesh):
    def function(x, up, down):
        partial = (x @ up).relu().square() @ down
        return partial.redistribute(mesh, [Replicate()]).softmax(-1)

    torch.manual_seed(0)
    layouts = [((4, 8), Replicate()), ((8, 6), Shard(1)), ((6, 8), Shard(0))]
    args = [
        distribute_tensor(torch.randn(shape) / 2, mesh, [placement]) for shape, placement in layouts
    ]
    for training in (False, True):
        outcomes = []
        for run in (compile_function(function, fullgraph=True), function):
            leaves = [copy.deepcopy(tensor).requires_grad_(training) for tensor in args]
            result = run(*leaves)
            gradients = torch.autograd.grad(result.square().sum(), leaves) if training else ()
            outcomes.append([tensor.full_tensor() for tensor in (result, *gradients)])
        assert_close(*outcomes)


def check_collectives(mesh):
    def function(x):
        first, second = x * 2, x + 1
        dist.all_reduce(first)
        dist.all_reduce(second, dist.ReduceOp.MAX)
        return second.sin() + first

    x = torch.arange(5.0) * (dist.get_rank() + 1)
    assert_close(compile_function(function, fullgraph=True)(x), function(x))


def run_rank(rank, init_method):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    warnings.simplefilter("error", FallbackWarning)
    torch.set_num_threads(1)
    timeout = datetime.timedelta(minutes=3)
    dist.init_process_group("gloo", init_method, timeout, world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    # DDP comes twice, the second time from the disk cache.
    for check in (check_ddp, check_ddp, check_fsdp, check_dtensor, check_collectives):
        torch.compiler.reset()
        with mock.patch.object(backend, "parse_options", wraps=backend.parse_options) as entered:
            check(mesh)
        assert entered.called, f"{check.__name__} compiled nothing"
    dist.destroy_process_group()


def test_two_processes_match_eager(tmp_path, monkeypatch):
    # Whichever rank comes second may load what the other has stored.
    monkeypatch.setenv("SPOTWELD_CACHE_DIR", str(tmp_path))
    torch.multiprocessing.spawn(run_rank, args=((tmp_path / "meeting").as_uri(),), nprocs=2)
