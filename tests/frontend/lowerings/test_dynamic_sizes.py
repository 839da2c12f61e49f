"""Lowerings that must stay right, and fast, at other sizes than the example's."""

import pytest
import torch
from agreement import check, record_graphs
from saving import Model, save_and_load
from torch.testing import assert_close

from spotweld import pipeline
from spotweld.graph.nodes import Product, Reduce
from spotweld.index.shapes import estimate_volume

AUTO = torch.export.Dim.AUTO


def test_isin_does_not_compare_all_pairs_of_a_dynamic_size():
    elements, members = torch.randint(40, (20,)), torch.randint(40, (21,))
    check(lambda x, y: torch.isin(x, y), elements, members, dynamic=True, library="isin")


@pytest.mark.parametrize("dtype", [torch.int64, torch.float16, torch.float32])
def test_a_saved_isin_bisects(tmp_path, monkeypatch, dtype):
    plans, plan_graph = [], pipeline.plan_graph
    monkeypatch.setattr(
        pipeline, "plan_graph", lambda graph: plans.append(plan_graph(graph)) or plans[-1]
    )
    model = Model(lambda _, x, y: torch.isin(x, y, invert=True))
    example = torch.zeros(20, 2, dtype=dtype), torch.zeros(21, dtype=dtype)
    program = save_and_load(
        tmp_path,
        model,
        example,
        dynamic_shapes=[{0: torch.export.Dim("n")}, {0: torch.export.Dim("m")}],
    )
    assert not any(isinstance(node.op, Reduce) for plan in plans for node in plan.graph.nodes)
    special = torch.tensor([torch.nan, -0.0, torch.inf, -torch.inf])
    for count in (0, 1, 5, 700):
        x, y = (torch.randint(-500, 500, shape).to(dtype) for shape in ((300, 2), (count,)))
        if dtype.is_floating_point and count > 4:
            x[:4, 0], x[4, 0], y[:3] = special, 0, special[:3]
        assert program(x, y).equal(model(x, y))


def test_a_product_of_dynamic_sizes_keeps_few_partial_results():
    left, right = (torch.randint(-2, 3, (20_000, width)).float() for width in (10, 12))
    with record_graphs() as graphs:
        compiled = check(lambda a, b: a.T @ b, left, right, dynamic=True)
    (node,) = (node for graph in graphs for node in graph.nodes if isinstance(node.op, Product))
    assert estimate_volume(node.shape) <= 16 * 10 * 12
    for depth in (2, 300, 4097):
        assert compiled(left[:depth], right[:depth]).equal(left[:depth].T @ right[:depth])


def test_an_empty_batch_keeps_the_running_statistics(tmp_path):
    model = Model(lambda self, x, _: self.norm(x), norm=torch.nn.BatchNorm2d(3)).train()
    x = torch.randn(4, 3, 2, 2)
    program = save_and_load(
        tmp_path, model, (x, None), dynamic_shapes=({0: torch.export.Dim("n")}, None)
    )
    for batch in (x, x[:0], x[:1]):
        assert_close(program(batch, None), model(batch, None))
        for name, buffer in model.named_buffers():
            assert_close(torch.tensor(program.buffers[name]), buffer)


INVERSE_TRANSFORMS = {
    "default length": lambda z: torch.fft.irfft(z),
    "fixed length": lambda z: torch.fft.irfft(z, 2 * z.size(1) - 1, norm="ortho"),
    "planes": lambda z: torch.fft.irfft2(z),
    "Hermitian": lambda z: torch.fft.hfft(z),
    "round trip": lambda z: torch.fft.irfft(torch.fft.rfft(z.real), z.size(1)),
}


@pytest.mark.parametrize("name", INVERSE_TRANSFORMS)
def test_an_inverse_real_transform_of_a_dynamic_length(tmp_path, name):
    model = Model(lambda _, pairs, __: INVERSE_TRANSFORMS[name](torch.view_as_complex(pairs)))
    program = save_and_load(
        tmp_path, model, (torch.randn(3, 9, 2), None), dynamic_shapes=({1: AUTO}, None)
    )
    for length in (9, 4, 20, 35):
        pairs = torch.randn(3, length, 2) / 4
        assert_close(program(pairs, None), model(pairs, None))
