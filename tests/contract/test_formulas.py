"""Ops at the edges where PyTorch's own expansions, or an obvious formula, differ from eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_agrees, check

import spotweld
from spotweld.frontend.capture import decompositions

INF, NAN = math.inf, math.nan
aten = torch.ops.aten
SIXTEEN_BITS = [torch.float16, torch.bfloat16]


def make_leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def has_python_expansion(op):
    return any(key.name in ("Autograd", "CompositeImplicitAutograd") for key in op.py_kernels)


def test_every_expansion_that_tracing_makes_has_been_read():
    """A new version of PyTorch may bring more. Compare each with eager's kernel, then add it."""
    like_eager = """_upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_lanczos2d_aa
        broadcast_tensors cudnn_batch_norm empty istft matmul native_batch_norm
        pad_sequence stft tensor_split to_dense unsafe_chunk"""
    packets = [getattr(aten, name) for name in list(aten)]
    ops = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    with decompositions.use_eager_semantics():
        builtin_ops = {op for op in ops if has_python_expansion(op)} - set(
            decompositions._get_kernel_overrides()
        )
    assert {str(op).split(".")[1] for op in builtin_ops} <= set(like_eager.split())
    assert has_python_expansion(aten.softshrink.default)


@pytest.mark.parametrize("dtype", SIXTEEN_BITS, ids=str)
def test_thresholds_and_roots_in_sixteen_bits(dtype):
    def apply_thresholds(x):
        return F.softshrink(x, 0.3337), F.hardshrink(x, 0.3337), x.detach().logit(1e-6)

    x = torch.tensor([0.3337, -0.3337, 0, 1, 2.5, INF, -INF] * 9, dtype=dtype)
    check(apply_thresholds, x.clone().requires_grad_())
    check(lambda x: (x**0.5, x**-0.5, 1 / (-x) ** 0.5), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
def test_ldexp_beyond_the_range(dtype):
    x = torch.tensor([0, 1e-300, 1e-30, -3, INF], dtype=dtype)[:, None]
    exponents = torch.tensor([-5000, -200, 0, 20, 200, 1500, 5000])
    check(torch.ldexp, x, exponents)
    check(
        lambda x, exponent: x.ldexp(exponent),
        x,
        torch.tensor([-INF, -200, 0.5, 20, 200, INF], dtype=dtype),
    )


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_margin_losses_at_ties_and_terminators(reduction):
    def compute_losses(x, label, labels, weight):
        return (
            F.multi_margin_loss(x, label, reduction=reduction),
            F.multi_margin_loss(x, label, 2, 0.5, weight, reduction=reduction),
            F.multi_margin_loss(x[0], label[0], reduction=reduction),
            F.multilabel_margin_loss(x, labels, reduction=reduction),
            F.multilabel_margin_loss(x[1], labels[1], reduction=reduction),
        )

    x = torch.tensor([[0, 1, 2, 0.5], [3, 2, 2.5, -1], [1, NAN, 0, 1]], requires_grad=True)
    labels = torch.tensor([[1, -1, 2, 0], [0, 0, 3, -1], [-1, 2, 2, 2]])
    check(compute_losses, x, torch.tensor([1, 0, 3]), labels, torch.rand(4))


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("align_corners", [False, True])
def test_grid_sample_at_ties_and_outside_the_image(mode, align_corners):
    def sample_grid(image, grid):
        paddings = "zeros", "border", "reflection"
        return [F.grid_sample(image, grid, mode, padding, align_corners) for padding in paddings]

    image = torch.randn(1, 2, 5, 6)
    # Whether a cubic weight is zero, and makes NaN of this, depends on rounding.
    image[0, 0, 0, 0] = 1e3 if mode == "bicubic" else INF
    coordinates = torch.cat(
        (torch.arange(-36, 37) / 12, torch.tensor([0.2, 0.6, 301.3, -INF, NAN]))
    )
    check(sample_grid, image, torch.cartesian_prod(coordinates, coordinates[::7])[None, None])


def test_grid_sample_of_a_wide_bfloat16_image():
    """Eager's own kernel gives garbage for it."""
    image, grid = (
        torch.rand(1, 1, 345, 456).bfloat16(),
        (torch.rand(1, 9, 37, 2) * 2 - 1).bfloat16(),
    )
    compiled = torch.compile(
        lambda *args: F.grid_sample(*args, "bilinear", "border", False), backend="spotweld"
    )
    exact = F.grid_sample(image.double(), grid.double(), "bilinear", "border", False)
    torch.testing.assert_close(compiled(image, grid), exact.bfloat16())


@pytest.mark.parametrize(
    ("dtype", "shape", "layout"),
    [
        (torch.bfloat16, (1, 2, 129, 256), torch.contiguous_format),
        (torch.bfloat16, (1, 2, 3, 456), torch.contiguous_format),
        (torch.float16, (1, 8, 65, 64), torch.channels_last),
    ],
)
def test_nearest_samples_of_an_image_that_16_bits_cannot_address(dtype, shape, layout):
    def sample_grid(image, grid):
        return F.grid_sample(image, grid, "nearest", "border", True)

    image = torch.rand(shape).to(dtype, memory_format=layout)
    grid = (torch.rand(1, 40, 40, 2) * 2.4 - 1.2).to(dtype)
    samples = torch.compile(sample_grid, backend="spotweld")(image, grid)
    assert torch.equal(samples, sample_grid(image.float(), grid.float()).to(dtype))


def test_nearest_samples_of_a_small_bfloat16_image_are_eagers():
    image, grid = torch.rand(1, 2, 128, 256), torch.rand(1, 40, 40, 2) * 2 - 1
    check(
        lambda *args: F.grid_sample(*args, "nearest", "border", True),
        image.bfloat16(),
        grid.bfloat16(),
        library="grid_sampler_2d",
    )


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("width", [4, 70])
def test_a_scale_factor_that_keeps_or_doubles_the_size(mode, width):
    def resize_image(x):
        return [F.interpolate(x, scale_factor=(k, 2.5), mode=mode) for k in (1.24, 2.24)]

    assert_agrees(
        torch.compile(resize_image, backend="spotweld"), resize_image, [make_leaf(1, 2, 4, width)]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_nearest_elements_at_ties(dtype):
    def resize_image(x):
        sizes = [(3, 11), (41, 82), (123, 21), (47, 94)]
        return [F.interpolate(x, s, mode=m) for s in sizes for m in ("nearest", "nearest-exact")]

    x = torch.randn(1, 1, 14, 26, dtype=dtype)
    assert_agrees(
        torch.compile(resize_image, backend="spotweld"), resize_image, [x], identical=True
    )


def test_an_infinity_does_not_spread_along_a_dimension_that_keeps_its_size():
    x = torch.ones(1, 1, 5, 3)
    x[..., 2, :] = INF
    check(lambda x: F.interpolate(x, (5, 7), mode="bilinear"), x)


def test_rearrangements_copy_and_keep_eagers_layout():
    def apply_shuffles(x):
        shuffled = [F.channel_shuffle(x, groups) for groups in (1, 2, 4)]
        pixels = F.pixel_shuffle(x, 1), F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 1)
        return shuffled, pixels, F.unfold(x, 1), F.fold(x.flatten(2), (3, 5), 1), x.rot90(0)

    x = torch.randn(2, 4, 3, 5)
    check(apply_shuffles, x)
    check(apply_shuffles, x.contiguous(memory_format=torch.channels_last))


def test_one_hot_is_contiguous_and_checks_its_labels():
    labels = torch.tensor([[0, 2, 1], [1, 1, 0]]).t()
    compiled = check(lambda labels: F.one_hot(labels, 3), labels)
    for shift in (-1, 1):
        with pytest.raises(RuntimeError):
            compiled(labels + shift)


def test_dropout_outside_training_copies():
    check(lambda x: torch.native_dropout(x, 0.5, False), torch.randn(9))


@pytest.mark.xfail(
    torch.__version__ < "2.13",
    reason="Dynamo 2.11 cannot trace pow with an exponent that depends on data",
    raises=torch._dynamo.exc.UserError,
)
def test_a_root_whose_exponent_is_read_from_a_tensor():
    check(
        lambda x, exponent: x ** exponent.item(), torch.tensor([-INF, -0.0, 4]), torch.tensor(0.5)
    )


def test_the_gradient_of_resizing_that_is_left_to_eager_with_symbolic_sizes():
    def resize_signal(x):
        return F.interpolate(x, 9, mode="nearest-exact"), F.interpolate(x, scale_factor=1.1)

    compiled = torch.compile(resize_signal, backend="spotweld", dynamic=True)
    assert_agrees(compiled, resize_signal, [make_leaf(2, 3, 4)])


def test_masked_index_counts_from_the_end():
    index, mask = torch.tensor([-1, 9, 2]), torch.tensor([True, False, True])
    check(lambda x, i, m: aten._unsafe_masked_index(x, m, [i], 7), torch.randn(4), index, mask)


@pytest.mark.parametrize(
    ("shape", "gain", "dim"), [((3,), (3,), 0), ((3, 4, 2), (3, 1, 1), 0), ((3, 4), (1, 4), 1)]
)
def test_weight_norm(shape, gain, dim):
    def normalize_weight(direction, gain):
        return torch._weight_norm(direction, gain, dim)

    assert_agrees(
        torch.compile(normalize_weight, backend="spotweld"),
        normalize_weight,
        [make_leaf(*shape), make_leaf(*gain)],
    )


def test_batch_norm_with_parameters_of_higher_rank():
    def normalize_batch(x, mean, variance, weight):
        return F.batch_norm(x, mean, variance, weight), F.batch_norm(
            x, None, None, weight, mean, True
        )

    check(
        normalize_batch,
        torch.randn(2, 5, 3, 4),
        torch.randn(5),
        torch.rand(5),
        torch.randn(5, 1, 1, 1),
    )


def test_normalising_constant_data_gives_zeros():
    def apply_norms(x):
        return F.group_norm(x, 2), F.instance_norm(x), F.instance_norm(x, eps=0.0)

    results = torch.compile(apply_norms, backend="spotweld")(torch.full((1, 4, 5, 6), 255.0))
    assert not any(result.any() for result in results)


def test_batch_variance_far_from_zero():
    def compute_running_variance(x):
        running = torch.ones(3)
        F.batch_norm(x, torch.zeros(3), running, training=True, momentum=1.0)
        return running

    x = torch.randn(4, 3, 1000) * 0.2 + 1234567.875
    actual = torch.compile(compute_running_variance, backend="spotweld")(x)
    torch.testing.assert_close(actual, x.double().var((0, 2)).float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("kind", [torch.nn.GRU, torch.nn.LSTM, torch.nn.RNN])
def test_recurrent_layers_keep_the_dropout_between_them(kind):
    layer = kind(3, 4, 2, batch_first=True, dropout=0.5, bidirectional=True).requires_grad_(False)
    x = torch.randn(2, 3, 3)
    assert_agrees(spotweld.trace(layer, x), layer, [x])


@pytest.mark.parametrize("name", ["normal_", "uniform_", "bernoulli_", "exponential_"])
def test_draws_into_a_view_with_gaps(name):
    def sample_into_views(x):
        return getattr(x[:, 1], name)(), getattr(x[::2, 2:], name)(), torch.rand(3)

    assert_agrees(
        torch.compile(sample_into_views, backend="spotweld"),
        sample_into_views,
        [torch.zeros(32, 5)],
    )


def test_calls_that_dynamo_would_split():
    def apply_updates(x, large, small, average):
        torch._foreach_lerp_([average], [x], 0.3337)
        return torch.addcdiv(x, large, small, value=1e-3)

    args = [torch.randn(64).half(), torch.full((64,), 300.0).half(), torch.rand(64).half() / 500]
    check(apply_updates, *args, torch.randn(64).half(), identical=True)


@pytest.mark.parametrize("fill", [True, 2**40 + 1, 0.5])
def test_full_takes_its_dtype_from_a_tensor(fill):
    check(lambda x: torch.full((3,), x), torch.tensor(fill))


@pytest.mark.parametrize(
    "function", [lambda x: x.clamp(max=300), lambda x: x.add(x, alpha=300), lambda x: x**300]
)
def test_a_number_that_does_not_fit_is_refused(function):
    with pytest.raises(RuntimeError, match="without overflow"):
        torch.compile(function, backend="spotweld")(torch.ones(3, dtype=torch.int8))


def test_a_gradient_whose_formula_checks_for_errors():
    def compute_spectrum(x):
        return torch.linalg.eigvals(x).abs()

    assert_agrees(
        torch.compile(compute_spectrum, backend="spotweld"), compute_spectrum, [make_leaf(3, 3)]
    )
