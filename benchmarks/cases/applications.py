"""Fragments of real programs, which mix several families of ops."""

import math

import torch
import torch.nn.functional as F

from benchmarks.cases.families import (
    make_affine_inputs,
    make_binary_inputs,
    make_unary_inputs,
    register_family,
)


def register_application(inputs):
    return lambda function: register_family(function.__name__.replace("_", " "), function, inputs)


def make_heads(shapes, dtype=torch.float32):
    return torch.randn(2, max(shapes.elements // 960, 2), 6, 80).to(dtype).transpose(1, 2)


def make_scores(shapes, dtype=torch.float32):
    side = math.isqrt(shapes.elements // 12)
    return torch.randn(2, 6, side, side).to(dtype)


def make_image(shapes, channels=1):
    side = math.isqrt(shapes.elements // (2 * channels))
    return torch.rand(2, channels, side, side + 3)


@register_application(lambda s: [s.make_narrow_matrix(2 * 344).bfloat16()])
def geglu_bfloat16(x):
    gate, up = x.chunk(2, -1)
    return F.gelu(gate) * up


@register_application(
    lambda s: [
        s.make_narrow_matrix(3 * 200),
        s.make_narrow_matrix(3 * 200),
        s.make_narrow_matrix(600)[:, :200].clone(),
    ]
)
def gru_cell(from_input, from_hidden, hidden):
    (ir, iz, new), (hr, hz, old) = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    candidate = (new + (ir + hr).sigmoid() * old).tanh()
    return candidate + (iz + hz).sigmoid() * (hidden - candidate)


@register_application(lambda s: [make_heads(s, torch.bfloat16), torch.rand(80).bfloat16()])
def head_norm_bfloat16(q, weight):
    return F.rms_norm(q, weight.shape, weight)


@register_application(lambda s: [make_scores(s), torch.rand(6, 1, 1)])
def alibi_softmax(x, slopes):
    positions = torch.arange(x.shape[-1])
    distance = positions - positions[:, None]
    return (
        (30 * (x / 30).tanh() + slopes * distance).masked_fill(distance > 0, -math.inf).softmax(-1)
    )


@register_application(make_binary_inputs)
def softmax_gradient(grad, y):
    return y * (grad - (grad * y).sum(-1, keepdim=True)) * 0.125


@register_application(make_affine_inputs)
def modulated_norm(x, scale, shift):
    return x + F.layer_norm(x, scale.shape) * (1 + scale) + shift


@register_application(make_binary_inputs)
def distillation(student, teacher):
    student, teacher = (student / 2).log_softmax(-1), (teacher / 2).softmax(-1)
    return F.kl_div(student, teacher, reduction="batchmean")


@register_application(lambda s: [s.make_matrix(), s.sample_column_indices(1)[:, 0].clone()])
def smoothed_cross_entropy(logits, labels):
    return F.cross_entropy(logits, labels, label_smoothing=0.1)


@register_application(lambda s: [s.make_matrix(), s.make_matrix() > 1])
def focal_loss(logits, target):
    p = logits.sigmoid()
    losses = F.binary_cross_entropy_with_logits(logits, target.float(), reduction="none")
    return (losses * torch.where(target, 1 - p, p) ** 2).mean()


@register_application(make_binary_inputs)
def cosine_similarity(a, b):
    return F.cosine_similarity(a, b)


@register_application(lambda s: [s.make_image().flatten(2), s.make_image().flatten(2)[..., 0] > 0])
def masked_mean(tokens, mask):
    return F.normalize((tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1))


@register_application(
    lambda s: [s.make_narrow_matrix(64).to(torch.uint8), s.make_narrow_matrix(64)[:, :1].half()]
)
def unpack_nibbles(packed, scales):
    return (torch.stack((packed & 15, packed >> 4), -1).flatten(1).half() - 8) * scales


@register_application(lambda s: [s.make_narrow_matrix(32).bfloat16()])
def block_quantize(x):
    scale = x.abs().amax(1, keepdim=True).float() / 7
    return (x / scale).round().clamp(-8, 7).to(torch.int8), scale


@register_application(lambda s: [s.make_narrow_matrix(8)])
def top_two_experts(logits):
    p = logits.softmax(-1)
    first, first_index = p.max(-1, keepdim=True)
    second, second_index = p.scatter(1, first_index, 0).max(-1, keepdim=True)
    return torch.cat((first, second), 1) / (first + second), torch.cat(
        (first_index, second_index), 1
    )


@register_application(lambda s: [s.make_matrix(), s.make_matrix(), s.make_matrix().abs() + 0.1])
def trust_ratio_step(weight, mean, square):
    update = mean / (square.sqrt() + 1e-6) + 0.01 * weight
    return weight - 0.01 * weight.norm() / update.norm() * update


@register_application(make_unary_inputs)
def factored_second_moment(grad):
    square = grad.square() + 1e-30
    rows, columns = square.mean(1, keepdim=True), square.mean(0)
    return grad * (rows / rows.mean()).rsqrt() * columns.rsqrt()


@register_application(lambda s: [torch.randn(math.isqrt(s.elements), 3)])
def gravity(positions):
    displacements = positions - positions[:, None]
    return (displacements * (displacements.square().sum(-1, keepdim=True) + 0.01) ** -1.5).sum(1)


@register_application(lambda s: [s.make_narrow_matrix(3), s.make_narrow_matrix(3)])
def reflect_rays(rays, normals):
    normals = F.normalize(normals, dim=1)
    return rays - 2 * (rays * normals).sum(1, keepdim=True) * normals + rays.cross(normals, 1)


@register_application(lambda s: [s.make_narrow_matrix(4), s.make_narrow_matrix(4)])
def decode_boxes(deltas, anchors):
    centres = anchors[:, :2] + deltas[:, :2] * anchors[:, 2:]
    halves = 0.5 * deltas[:, 2:].clamp(max=4).exp() * anchors[:, 2:]
    return torch.cat((centres - halves, centres + halves), 1)


@register_application(lambda s: [make_image(s)])
def edges(image):
    p = F.pad(image, (1, 1, 1, 1), "replicate")
    across, down = p[..., 2:] - p[..., :-2], p[..., 2:, :] - p[..., :-2, :]
    across = across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]
    down = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]
    return (across.square() + down.square() + 1e-6).sqrt()


@register_application(lambda s: [make_image(s, 3)])
def saturate(image):
    grey = 0.3 * image[:, :1] + 0.59 * image[:, 1:2] + 0.11 * image[:, 2:]
    return (grey + 1.3 * (image - grey)).clamp(1e-3, 1) ** (1 / 2.2)


@register_application(lambda s: [make_image(s, 3)])
def to_pixels(image):
    return (image * 255).round().to(torch.uint8).permute(0, 2, 3, 1).contiguous()


@register_application(lambda s: [s.make_matrix().double(), s.make_matrix().double()])
def periodic_wave_float64(u, previous):
    around = u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1)
    return 2 * u - previous + 0.1 * (around - 4 * u)


@register_application(lambda s: [(s.make_matrix() > 0).to(torch.uint8)])
def game_of_life(cells):
    rows = cells + cells.roll(1, 0) + cells.roll(-1, 0)
    count = rows + rows.roll(1, 1) + rows.roll(-1, 1) - cells
    return ((count == 3) | ((count == 2) & (cells == 1))).to(torch.uint8)


@register_application(lambda s: [torch.randn([round(s.elements ** (1 / 3))] * 3)])
def diffusion_in_3d(u):
    inner = slice(1, -1)
    around = u[2:, inner, inner] + u[:-2, inner, inner] + u[inner, 2:, inner] + u[inner, :-2, inner]
    result = u.clone()
    result[inner, inner, inner] = (around + u[inner, inner, 2:] + u[inner, inner, :-2]) / 6
    return result


@register_application(lambda s: [torch.randn(max(s.elements // 75_264, 1), 28, 28, 96)])
def shifted_windows(x):
    x = F.layer_norm(x, x.shape[-1:]).roll((-3, -3), (1, 2))
    return x.unflatten(2, (-1, 7)).unflatten(1, (-1, 7)).transpose(2, 3).flatten(3, 4).flatten(0, 2)


@register_application(lambda s: [s.make_image(), s.make_channel_vector(), s.make_channel_vector()])
def norm_over_channels(x, weight, bias):
    return F.layer_norm(x.permute(0, 2, 3, 1), weight.shape, weight, bias).permute(0, 3, 1, 2) + x


@register_application(lambda s: [torch.rand(s.elements // 63, 3), 2.0 ** torch.arange(10)])
def positional_encoding(points, frequencies):
    angles = (points[..., None] * frequencies).flatten(1)
    return torch.cat((points, angles.sin(), angles.cos()), 1)


@register_application(
    lambda s: [s.make_narrow_matrix(48).abs(), torch.rand(s.elements // 48, 48, 3)]
)
def render_rays(density, colours):
    weights = (1 - (-density).exp()) * (density - density.cumsum(1)).exp()
    return (weights[..., None] * colours).sum(1)


@register_application(
    lambda s: [torch.randn(s.elements // 60, 5), torch.randn(12, 5), torch.rand(12, 5) + 1]
)
def mixture_likelihood(x, means, scales):
    return (-0.5 * ((x[:, None] - means) / scales).square() - scales.log()).sum(-1).logsumexp(-1)


@register_application(lambda s: [s.make_matrix(), torch.randn(s.rows, 4)])
def causal_convolution(x, weight):
    padded = F.pad(x, (3, 0))
    return F.silu(sum(padded[:, k : k + x.shape[1]] * weight[:, k, None] for k in range(4)))


@register_application(lambda s: [s.make_matrix(torch.int32)])
def hash_buckets(keys):
    keys = (keys ^ (keys >> 15)) * 0x2C1B3C6D
    return (keys ^ (keys >> 12)) % 1009
