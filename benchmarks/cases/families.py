"""One small program for each family of ops, on shapes sampled from a seed."""

import torch
import torch.nn.functional as F

FAMILIES = {}


class Shapes:
    """Ragged sizes that make tensors of about `elements` elements."""

    def __init__(self, random, elements):
        self.columns = random.randint(200, 1500) if elements > 20_000 else random.randint(20, 90)
        self.rows = max(elements // self.columns, 2)
        self.elements = self.rows * self.columns
        self.channels = 8 * random.randint(3, 12) if elements > 20_000 else 8
        self.side = random.randint(13, 40) if elements > 20_000 else random.randint(6, 12)
        self.batch = max(elements // (self.channels * self.side**2), 2)

    def make_matrix(self, dtype=torch.float32):
        return (torch.randn(self.rows, self.columns) * (1 if dtype.is_floating_point else 9)).to(
            dtype
        )

    def make_row(self, dtype=torch.float32):
        return torch.randn(self.columns).to(dtype)

    def make_narrow_matrix(self, width):
        return torch.randn(self.elements // width, width)

    def make_image(self):
        return torch.randn(self.batch, self.channels, self.side, self.side)

    def make_channels_last_image(self):
        return self.make_image().contiguous(memory_format=torch.channels_last)

    def make_channel_vector(self):
        return torch.rand(self.channels) + 0.5

    def sample_row_indices(self):
        return torch.randint(self.rows, (self.rows,))

    def sample_column_indices(self, count):
        return torch.randint(self.columns, (self.rows, count))


def register_family(name, function, inputs):
    FAMILIES[name] = function, inputs


def make_unary_inputs(shapes):
    return [shapes.make_matrix()]


def make_binary_inputs(shapes):
    return [shapes.make_matrix(), shapes.make_matrix()]


def make_affine_inputs(shapes):
    return [shapes.make_matrix(), shapes.make_row(), shapes.make_row()]


def rotate_pairs(x, cos, sin):
    return x * cos + torch.stack((-x[:, 1::2], x[:, ::2]), -1).flatten(1) * sin


def batch_norm(x, w, b):
    return F.batch_norm(x, None, None, w, b, training=True).relu()


def frozen_norm(x, w, b):
    return F.batch_norm(x, b.detach(), w.detach(), w, b).relu()


def swap_heads(x):
    return (x * 2).transpose(1, 2).contiguous()


register_family("arithmetic", lambda a, b: (a * b + 2) * a - b, make_binary_inputs)
register_family("activations", lambda a: F.gelu(a) + F.softplus(a) * F.elu(a), make_unary_inputs)
register_family("trigonometry", lambda a, b: a.sin() * b.cos() + a.atan2(b), make_binary_inputs)
register_family("power", lambda a, b: (a.abs() + 1) ** b + a**3, make_binary_inputs)
register_family(
    "select", lambda a, b: torch.where(a > b, a, b * 2).clamp(-1, 1), make_binary_inputs
)
for _dtype in (torch.float64, torch.bfloat16, torch.float16):
    _name = str(_dtype).removeprefix("torch.")
    register_family(
        f"gate {_name}",
        lambda a, b: F.silu(a) * b + a,
        lambda s, d=_dtype: [s.make_matrix(d), s.make_matrix(d)],
    )
    register_family(
        f"softmax {_name}", lambda a: (a * 0.5).softmax(-1), lambda s, d=_dtype: [s.make_matrix(d)]
    )
register_family(
    "bytes",
    lambda a, b: (a + b).clamp(3, 90) ^ b,
    lambda s: [s.make_matrix(torch.uint8), s.make_matrix(torch.uint8)],
)
register_family(
    "integers", lambda a: (a * 31 + 7) % 11 + a // 3, lambda s: [s.make_matrix(torch.int64)]
)
register_family(
    "dequantize", lambda a, w: a.float() * w, lambda s: [s.make_matrix(torch.int8), s.make_row()]
)
register_family("row sum", lambda a, b: (a * b).sum(1), make_binary_inputs)
register_family("column sum", lambda a, b: (a * b).sum(0), make_binary_inputs)
register_family("full sum", lambda a, b: (a - b).square().mean(), make_binary_inputs)
register_family("middle sum", lambda a: a.square().sum(1), lambda s: [s.make_image()])
register_family(
    "few long rows",
    lambda a: (a * 2).log_softmax(1),
    lambda s: [s.make_narrow_matrix(3).t().contiguous()],
)
register_family("short rows", lambda a: (a * 2).softmax(1), lambda s: [s.make_narrow_matrix(10)])
register_family("rows of 49", lambda a: (a * 2).softmax(1), lambda s: [s.make_narrow_matrix(49)])
register_family(
    "xyz", lambda a: a / a.norm(dim=1, keepdim=True), lambda s: [s.make_narrow_matrix(3)]
)
register_family(
    "narrow columns", lambda a: (a - a.mean(0)) / a.std(0), lambda s: [s.make_narrow_matrix(6)]
)
register_family("column softmax", lambda a: (a * 2).softmax(0), make_unary_inputs)
register_family("max and index", lambda a: a.abs().max(1), make_unary_inputs)
register_family("column argmax", lambda a: a.abs().argmax(0), make_unary_inputs)
register_family("variance", lambda a: torch.var_mean(a * 2, 1), make_unary_inputs)
register_family("logsumexp", lambda a: a.logsumexp(1), make_unary_inputs)
register_family("any", lambda a: (a > 3).any(1), make_unary_inputs)
register_family("layer norm", lambda a, w, b: F.layer_norm(a, w.shape, w, b), make_affine_inputs)
register_family("rms norm", lambda a, w, b: F.rms_norm(a + b, w.shape, w), make_affine_inputs)
for _name, _image in (("", Shapes.make_image), (" channels last", Shapes.make_channels_last_image)):

    def _make_norm_inputs(shapes, image=_image):
        return [image(shapes), shapes.make_channel_vector(), shapes.make_channel_vector()]

    def _make_image_inputs(shapes, image=_image):
        return [image(shapes)]

    register_family(f"batch norm{_name}", batch_norm, _make_norm_inputs)
    register_family(f"frozen batch norm{_name}", frozen_norm, _make_norm_inputs)
    register_family(
        f"group norm{_name}", lambda x, w, b: F.silu(F.group_norm(x, 4, w, b)), _make_norm_inputs
    )
    register_family(
        f"max pool{_name}", lambda x: F.max_pool2d(x.relu(), 3, 2, 1), _make_image_inputs
    )
    register_family(f"average pool{_name}", lambda x: F.avg_pool2d(x.relu(), 2), _make_image_inputs)
    register_family(
        f"global pool{_name}", lambda x: x * x.mean((2, 3), True).sigmoid(), _make_image_inputs
    )
    register_family(
        f"nearest{_name}", lambda x: F.interpolate(x, scale_factor=2.0) + 1, _make_image_inputs
    )
    register_family(
        f"bilinear{_name}",
        lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear") + 1,
        _make_image_inputs,
    )
    register_family(
        f"reflect{_name}", lambda x: F.pad(x, (2, 2, 2, 2), "reflect") * 2, _make_image_inputs
    )
register_family(
    "to channels last",
    lambda x: (x + 1).contiguous(memory_format=torch.channels_last),
    lambda s: [s.make_image()],
)
register_family("pixel shuffle", lambda x: F.pixel_shuffle(x, 2).relu(), lambda s: [s.make_image()])
register_family("transpose", lambda a: (a + 1).t().contiguous(), make_unary_inputs)
register_family("swap heads", swap_heads, lambda s: [s.make_image()])
register_family("concat", lambda a, b: torch.cat((a + 1, b.relu(), a), 1) * 2, make_binary_inputs)
register_family(
    "interleave",
    rotate_pairs,
    lambda s: [s.make_narrow_matrix(64), torch.randn(64), torch.randn(64)],
)
register_family("roll", lambda a: a.roll(1, 1) + a.roll(-1, 0) - a, make_unary_inputs)
register_family("flip", lambda a: a.flip(1) * a, make_unary_inputs)
register_family("causal mask", lambda a: (a.tril() * 2).sum(1), make_unary_inputs)
register_family(
    "stencil", lambda a: a[1:-1, 2:] + a[1:-1, :-2] + a[2:, 1:-1] + a[:-2, 1:-1], make_unary_inputs
)
register_family("row cumsum", lambda a: (a * 2).cumsum(1), make_unary_inputs)
register_family("column cumsum", lambda a: (a * 2).cumsum(0), make_unary_inputs)
register_family(
    "embedding",
    lambda a, at: F.embedding(at, a) * 2,
    lambda s: [s.make_matrix(), s.sample_row_indices()],
)
register_family(
    "gather",
    lambda a, at: a.gather(1, at) * 2,
    lambda s: [s.make_matrix(), s.sample_column_indices(s.columns)],
)
register_family(
    "index add",
    lambda a, at: torch.zeros_like(a).index_add(0, at, a * 2),
    lambda s: [s.make_matrix(), s.sample_row_indices()],
)
register_family(
    "scatter add",
    lambda a, at: torch.zeros_like(a).scatter_add(1, at, a * 2),
    lambda s: [s.make_matrix(), s.sample_column_indices(s.columns)],
)
register_family(
    "cross entropy",
    F.cross_entropy,
    lambda s: [s.make_matrix(), s.sample_column_indices(1)[:, 0].clone()],
)
register_family(
    "losses",
    lambda a, b: F.smooth_l1_loss(a, b) + F.binary_cross_entropy_with_logits(a, b.sigmoid()),
    make_binary_inputs,
)
register_family("dropout", lambda a, b: F.dropout(a, 0.1) + b, make_binary_inputs)
