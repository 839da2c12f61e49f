"""How scalars are rounded on a GPU, as PyTorch's CUDA kernels do it. Fake tensors need no GPU."""

import numpy
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from spotweld.frontend.importer.importing import import_graph
from spotweld.graph.dtypes import float16
from spotweld.graph.nodes import Constant

aten = torch.ops.aten


def lower_to_nodes(function, *specs):
    with FakeTensorMode():
        args = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in specs]
        return import_graph(make_fx(function)(*args)).nodes


@pytest.mark.parametrize("divisor", [0.224, 0.001])
def test_the_reciprocal_of_a_divisor_is_taken_in_float64(divisor):
    nodes = lower_to_nodes(lambda x: aten.div.Tensor(x, divisor), ((8,), torch.float32, "cuda"))
    constants = {node.op.value for node in nodes if isinstance(node.op, Constant)}
    assert float(numpy.float32(1 / divisor)) in constants
    assert float(numpy.float32(1) / numpy.float32(divisor)) not in constants


@pytest.mark.parametrize("op", [aten.mul.Tensor, aten.div.Tensor, aten.add.Tensor], ids=str)
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_only_a_scalar_on_the_cpu_stays_unrounded(op, device):
    nodes = lower_to_nodes(
        lambda x, y: op(x, y), ((8,), torch.float16, "cuda"), ((), torch.float32, device)
    )
    is_rounded = any(node.dtype is float16 and not node.shape for node in nodes)
    assert is_rounded == (device == "cuda")
