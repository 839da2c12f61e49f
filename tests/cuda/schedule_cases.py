"""A program for each schedule and its edge cases, with a substring of its description."""

import torch
import torch.nn.functional as F
from torch import randint, randn


def compute_norm_gradients(grad, x, weight):
    scaled = grad * weight
    along = scaled - scaled.mean(1, keepdim=True) - x * (scaled * x).mean(1, keepdim=True)
    return along, (grad * x).sum(0), grad.sum(0)


def add_transposes(p, q):
    return (p.mT + q).contiguous(), (p + q.mT).contiguous()


def update_from_statistic(x, scale):
    """Every thread of a row reads the scale that the first one then overwrites."""
    x.mul_(scale)
    scale.copy_(x.amax(1, keepdim=True))
    return (x * scale).cumsum(1)


def rescale_by_last(x, scale):
    largest = x.amax(1, keepdim=True)
    result = (x - largest) * scale
    scale.copy_(largest)
    return result


def make_tied_values(*shape):
    return randint(3, shape).float()


# name: (function, a function that makes its arguments, a substring of the schedule's description)
CASES = {
    "wide": (lambda x, b: x * b + 1, lambda: (randn(70, 260), randn(260)), "pointwise, 4"),
    "narrow_type": (lambda x: x * 3, lambda: (randn(9000).bfloat16(),), "pointwise, 8"),
    "odd": (lambda x: x.sin(), lambda: (randn(20_001) * 1e6,), "pointwise, 1"),
    "offset": (lambda x: x[1:-3] + x[4:], lambda: (randn(4100),), "pointwise, 4"),
    "padded": (lambda x: F.pad(x, (4, 8, 1, 1)) + 1, lambda: (randn(9, 20),), "pointwise, 4"),
    "short_rows": (lambda x: x.softmax(1), lambda: (randn(70, 24),), "8 threads each, in reg"),
    "block_rows": (lambda x: x.softmax(1), lambda: (randn(5, 3000),), "256 threads each, in reg"),
    "largest_rows": (lambda x: x.log_softmax(1), lambda: (randn(5, 32003),), "1024 threads each,"),
    "vocabulary": (lambda x: x.softmax(1), lambda: (randn(4, 262_144) * 9,), "rows, 4"),
    "odd_vocabulary": (
        F.cross_entropy,
        lambda: (randn(5, 50257).requires_grad_(), randint(50257, (5,))),
        "rows, 1",
    ),
    "two_axes": (lambda x: x.var((0, 2)), lambda: (randn(6, 5, 44),), "rows, 4"),
    "full": (lambda x: (x.sum(), x.argmax()), lambda: (make_tied_values(100_003),), "rows, 1"),
    "positions": (
        lambda x: (x.argmin(1), x.argmax(0)),
        lambda: (make_tied_values(200, 600),),
        "columns",
    ),
    "flags": (lambda x: (x.any(1), x.all(0)), lambda: (randn(300, 520) > 2.5,), "columns, 8"),
    "doubles": (lambda x: x - x.mean(0), lambda: (randn(100, 38).double(),), "columns, 2"),
    "long_columns": (lambda x: x / x.std(0), lambda: (randn(2500, 36),), "columns, 4"),
    "few_columns": (lambda x: x.sum(0), lambda: (randint(99, (9001, 3)),), "columns, 1"),
    "both_ways": (compute_norm_gradients, lambda: (*randn(2, 150, 520), randn(520)), "rows, 4"),
    "both_ways_long": (
        compute_norm_gradients,
        lambda: (*randn(2, 35, 9001), randn(9001)),
        "rows, 1",
    ),
    "tiles": (add_transposes, lambda: (randn(2, 64, 96), randn(2, 96, 64)), "tiles, 4"),
    "ragged_tiles": (add_transposes, lambda: (randn(36, 100), randn(100, 36) > 0), "tiles, 4"),
    "odd_tiles": (add_transposes, lambda: (randn(33, 70).half(), randn(70, 33)), "tiles, 1"),
    "gather": (lambda x, i: x[i] * 2, lambda: (randn(50, 64), randint(50, (90,))), "pointwise, 4"),
    "scatter_rows": (
        lambda x, i, v: x.index_add(0, i, v),
        lambda: (make_tied_values(20, 136), randint(20, (90,)), make_tied_values(90, 136)),
        "scatter, 4",
    ),
    "scatter_elements": (
        lambda x, i, v: x.scatter_add(0, i, v),
        lambda: (make_tied_values(7, 12), randint(7, (90, 12)), make_tied_values(90, 12)),
        "scatter, 1",
    ),
    "histogram": (
        lambda x, i, v: x.index_add(0, i, v),
        lambda: (make_tied_values(30), randint(30, (200,)), make_tied_values(200)),
        "scatter, 1",
    ),
    "short_scan": (lambda x: x.cumsum(1), lambda: (randint(9, (40, 27)),), "rows, 1"),
    "long_scan": (lambda x: x.cumsum(0), lambda: (make_tied_values(30_004),), "rows, 4"),
    "column_scan": (lambda x: x.cumsum(0), lambda: (make_tied_values(30, 400),), "columns, 4"),
    "scan_used_later": (
        lambda x: (running := x.cumsum(1)) - running.amax(1, keepdim=True),
        lambda: (make_tied_values(3, 20_000),),
        "rows, 4",
    ),
    "in_place": (
        update_from_statistic,
        lambda: (make_tied_values(3, 2000), make_tied_values(3, 1)),
        "rows",
    ),
    "in_place_row": (rescale_by_last, lambda: (randn(3, 2000), randn(3, 1)), "rows"),
    "unrelated": (
        lambda *xs: [x.exp() for x in xs[:5]] + [x.sum(-1) for x in xs[5:]],
        lambda: [*(randn(size) for size in (400, 2048, 777, 3000, 520)), *randn(2, 9, 300)],
        "pointwise, 1",
    ),
    "empty": (lambda x: (x.sum(1), x + 1), lambda: (torch.empty(3, 0),), "pointwise"),
}
