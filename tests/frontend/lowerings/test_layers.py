"""Reductions, normalisation, losses, pooling and upsampling, with their gradients."""

import math

import pytest
import torch
import torch.nn.functional as F
from agreement import check

REDUCTIONS = {
    "sums": lambda x: (x.sum(), x.sum((0, 2), keepdim=True), x.mean(1), x.nansum(-1)),
    "extremes": lambda x: (x.amax((1, 3)), x.min(), x.max(2), x.min(0, True), x.argmax()),
    "spread": lambda x: (x.var(1), x.std((0, 3), correction=0), torch.var_mean(x), x.std(-1)),
    "norms": lambda x: [torch.linalg.vector_norm(x, p, (1, 2)) for p in (1, 2, 3, math.inf)],
    "logsumexp": lambda x: x.logsumexp((1, 2)),
    "logical": lambda x: ((x > 1).any(1), (x > -1).all((0, 3)), (x > 0).count_nonzero(2)),
    "scans": lambda x: (x.cumsum(1), x.cumsum(-1), x.cummax(2), x.cummin(3)),
    "softmax": lambda x: (x.softmax(1), x.softmax(-1), x.log_softmax(2), x.log_softmax(-1)),
}
WINDOWS = {
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
    "max_pool_dilated": lambda x: F.max_pool2d(x, (2, 3), (1, 2), 1, 2, ceil_mode=True),
    "max_pool_3d": lambda x: F.max_pool3d(x[None], 2),
    "avg_pool": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "avg_pool_unpadded": lambda x: F.avg_pool2d(x, (3, 4), 1, 1, count_include_pad=False),
    "beyond_the_input": lambda x: (
        F.avg_pool2d(x, 3000, ceil_mode=True),
        *F.max_pool2d(x, 3000, 9000, 1, 2, ceil_mode=True, return_indices=True),
    ),
    "avg_pool_1d": lambda x: F.avg_pool1d(x[0], 2, 3),
    "adaptive_avg": lambda x: (F.adaptive_avg_pool2d(x, (3, 11)), F.adaptive_avg_pool2d(x, 1)),
    "adaptive_max": lambda x: F.adaptive_max_pool2d(x, (4, 3), return_indices=True),
    "doubling": lambda x: F.interpolate(x, scale_factor=2.0),
    "nearest": lambda x: (F.interpolate(x, (10, 5)), F.interpolate(x, 12, mode="nearest-exact")),
    "bilinear": lambda x: F.interpolate(x, (10, 5), mode="bilinear"),
    "corners": lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear", align_corners=True),
    "bicubic": lambda x: F.interpolate(x, scale_factor=(2.3, 0.6), mode="bicubic"),
    "trilinear": lambda x: F.interpolate(x[None], (4, 8, 1), mode="trilinear"),
}
NORMS = {
    "layer": lambda x, w, b: (F.layer_norm(x.movedim(1, 3), (6,), w, b), F.layer_norm(x, (7, 9))),
    "rms": lambda x, w, b: F.rms_norm(x.movedim(1, 3), (6,), w),
    "group": lambda x, w, b: (F.group_norm(x, 3, w, b), F.group_norm(x, 1)),
    "instance": lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
    "batch": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
    "frozen_batch": lambda x, w, b: F.batch_norm(x, b.detach(), w.detach().abs(), w, b),
}
FORMS = {
    "contiguous": {},
    "channels_last": {"memory_format": torch.channels_last},
    "bfloat16": {"dtype": torch.bfloat16},
}


def make_image(form):
    return torch.randn(2, 6, 7, 9).to(**FORMS[form]).requires_grad_()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", REDUCTIONS | WINDOWS)
def test_one_operand(name, form):
    check((REDUCTIONS | WINDOWS)[name], make_image(form))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", NORMS)
def test_normalisation(name, form):
    x = make_image(form)
    check(NORMS[name], x, *(torch.randn(6, dtype=x.dtype, requires_grad=True) for _ in range(2)))


def test_batch_norm_updates_its_running_statistics():
    def function(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True, momentum=0.3)

    check(function, make_image("contiguous"), torch.randn(6), torch.rand(6))


@pytest.mark.parametrize("offset", [0, 1e3, 1e5])
def test_normalisation_far_from_zero(offset):
    def function(x):
        return F.layer_norm(x, (300,)), F.group_norm(x, 2), x.var(2)

    check(function, torch.randn(3, 4, 300) + offset)


def test_layer_norm_of_a_constant_row_is_zero():
    check(lambda x: F.layer_norm(x, (777,)), torch.full((2, 777), 1000.1))


def test_max_pool_picks_eagers_index_among_ties_nans_and_infinities():
    x = torch.tensor([-math.inf, -math.inf, -math.inf, 1, 1, math.nan])[torch.randint(6, (9, 8, 8))]
    check(lambda x: F.max_pool2d(x, 2, 1, 1, return_indices=True), x)


def test_softmax_of_masked_rows():
    x = torch.tensor([[-math.inf] * 3, [0, -math.inf, 1], [math.inf, 0, 0], [math.nan, 0, 0]])
    check(lambda x: (x.softmax(1), x.log_softmax(1), x.logsumexp(1)), x)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_classification_losses(reduction):
    def function(x, labels, weight):
        settings = {"reduction": reduction, "ignore_index": 2}
        return (
            F.cross_entropy(x, labels, weight, **settings),
            F.cross_entropy(x[:, :, 0, 0], labels[:, 0, 0], label_smoothing=0.1, **settings),
            F.nll_loss(x[0, :, 0, 0], labels[0, 0, 0], **settings),
        )

    check(function, make_image("contiguous"), torch.randint(6, (2, 7, 9)), torch.rand(6))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_regression_losses(reduction):
    def function(x, target):
        losses = F.mse_loss, F.l1_loss, F.huber_loss, F.smooth_l1_loss, F.soft_margin_loss
        losses += (F.binary_cross_entropy_with_logits,)
        results = [loss(x, target, reduction=reduction) for loss in losses]
        return results, F.binary_cross_entropy(x.sigmoid(), target, reduction=reduction)

    check(function, torch.randn(5, 19, requires_grad=True), torch.rand(5, 19))


def test_binary_cross_entropy_refuses_what_is_no_probability():
    compiled = check(lambda x, y: F.binary_cross_entropy(x, y), torch.rand(9), torch.rand(9))
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        compiled(torch.rand(9) + 1, torch.rand(9))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_bytes_are_resized_with_eagers_rounding(mode):
    def function(x):
        return F.interpolate(x, (5, 11), mode=mode) + 1

    check(function, torch.randint(256, (2, 3, 7, 4)).byte(), library=f"upsample_{mode}2d")


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{"size": (1, 40)}, {"size": (23, 2)}, {"size": (6, 1)}, {"scale_factor": (0.35, 3.3)}],
    ids=str,
)
def test_the_gradient_of_resizing_by_any_ratio(mode, align_corners, settings):
    def function(x, column):
        options = {"mode": mode, "align_corners": align_corners, **settings}
        return F.interpolate(x, **options), F.interpolate(column, **options)

    shapes = (1, 2, 7, 9), (1, 2, 11, 1)
    check(
        function, *(torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
    )


def test_an_infinite_gradient_reaches_only_the_elements_that_were_resized_into_it():
    x, gradient = torch.randn(1, 1, 9, requires_grad=True), torch.zeros(1, 1, 14)
    gradient[..., 5] = math.inf

    def function(x):
        return F.interpolate(x, 14, mode="linear")

    compiled = torch.compile(function, backend="spotweld")
    actual, expected = (torch.autograd.grad(run(x), x, gradient) for run in (compiled, function))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("padding", [(1, 2, 6, 0), (8, 8, -1, 3), (-2, 3, 0, -1)])
@pytest.mark.parametrize("form", FORMS)
def test_the_gradient_of_reflection(padding, form):
    check(lambda x: F.pad(x, padding, "reflect"), make_image(form))


def test_dilated_padding_never_wins_a_max_pool():
    x = torch.tensor([-math.inf, -math.inf, -math.inf, 1])[torch.randint(4, (9, 8, 8))]
    check(lambda x: F.max_pool2d(x, 3, 1, 1, 2, return_indices=True), x)
