"""Matmuls, attention and convolutions with random shapes, dtypes and layouts.

Operands are scaled so that the results are near 1, which lets one tolerance serve every shape.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

DTYPES = {"float32": 14, "float64": 2, "bfloat16": 2, "float16": 1}  # With sampling weights.
# How many times slower than float32 eager can be. A case in such a dtype gets that much less work.
EAGER_SLOWDOWN = {torch.float64: 2, torch.bfloat16: 8, torch.float16: 50, torch.int8: 20}
MAX_ELEMENTS = 1 << 24
EQUATIONS = [
    "mk,nk->mn",
    "km,kn->nm",
    "bmk,kn->bmn",
    "bmk,bnk->bmn",
    "mbk,nbk->bmn",
    "bmk,bk->bm",
    "bkm,nk->bnm",
    "mbk,bkn->mn",
]
KINDS = {}


@dataclass
class Case:
    function: Callable
    args: list
    description: str
    operations: int  # Multiplications and additions, each counted.
    is_dynamic: bool = False


class Sampler:
    """Samples sizes, and tensors of one `dtype`."""

    def __init__(self, random, dtype):
        self.random, self.dtype = random, dtype

    def sample_size(self, max_size):
        """Samples a log-uniform size up to `max_size`. Half are rounded, as sizes in models are."""
        size = round(max_size ** self.random.random())
        unit = 64 if size > 128 else 8 if size > 8 else 1
        return size // unit * unit if self.random.random() < 0.5 else size

    def sample_batch_size(self):
        return self.sample_size(self.random.choice((16, 16, 2048)))

    def make_tensor(self, shape, terms=1, order=None, is_sliced=False):
        """Returns a meta tensor of `shape`, and `terms`: the reduction length to scale it for."""
        order = order or range(len(shape))
        storage_shape = [shape[dimension] for dimension in order]
        if is_sliced:
            storage_shape[-1] += 3
        tensor = torch.empty(storage_shape, dtype=self.dtype, device="meta")[
            ..., : shape[order[-1]]
        ]
        tensor = tensor.permute([order.index(dimension) for dimension in range(len(shape))])
        return tensor, terms

    def make_matrix(self, *shape, terms=1):
        """Like `make_tensor`, but the last two dimensions may be transposed and the rows sliced."""
        order = list(range(len(shape)))
        if self.random.random() < 0.3:
            order[-2:] = reversed(order[-2:])
        return self.make_tensor(shape, terms, order, is_sliced=self.random.random() < 0.15)

    def sample_matmul_sizes(self):
        return self.sample_size(2048), self.sample_size(4096), self.sample_size(4096)


def register_kind(sample):
    """`sample` returns a function, its operands, the count of multiplications, and any settings."""
    KINDS[sample.__name__] = sample
    return sample


@register_kind
def mm(sampler):
    m, k, n = sampler.sample_matmul_sizes()
    return (
        lambda a, b: a @ b,
        [sampler.make_matrix(m, k), sampler.make_matrix(k, n, terms=k)],
        m * k * n,
    )


@register_kind
def addmm(sampler):
    m, k, n = sampler.sample_matmul_sizes()
    bias = sampler.make_tensor(sampler.random.choice([(n,), (n,), (m, n), (m, 1)]))
    operands = [bias, sampler.make_matrix(m, k), sampler.make_matrix(k, n, terms=k)]
    return lambda c, a, b: torch.addmm(c, a, b), operands, m * k * n


@register_kind
def bmm(sampler):
    batch, m, k, n = (
        sampler.sample_batch_size(),
        sampler.sample_size(512),
        sampler.sample_size(512),
        sampler.sample_size(512),
    )
    operands = [sampler.make_matrix(batch, m, k), sampler.make_matrix(batch, k, n, terms=k)]
    return lambda a, b: torch.bmm(a, b), operands, batch * m * k * n


@register_kind
def baddbmm(sampler):
    _, operands, multiplications = bmm(sampler)
    (batch, m, _), (_, _, n) = (tensor.shape for tensor, _ in operands)
    operands.append(sampler.make_tensor(sampler.random.choice([(batch, m, n), (batch, 1, n)])))
    return lambda a, b, c: torch.baddbmm(c, a, b, beta=0.5, alpha=2), operands, multiplications


@register_kind
def mv(sampler):
    m, k = sampler.sample_size(16384), sampler.sample_size(16384)
    return (
        lambda a, v: torch.mv(a, v),
        [sampler.make_matrix(m, k), sampler.make_tensor([k], k)],
        m * k,
    )


@register_kind
def linear(sampler):
    m, k, n = sampler.sample_matmul_sizes()
    batch = sampler.random.choice([[], [], [sampler.sample_size(8)]])
    operands = [sampler.make_tensor([*batch, m, k]), sampler.make_tensor([n, k], k)]
    if sampler.random.random() < 0.6:
        operands.append(sampler.make_tensor([n]))
    return lambda *operands: F.linear(*operands), operands, math.prod([*batch, m, k, n])


@register_kind
def einsum(sampler):
    equation = sampler.random.choice(EQUATIONS)
    sizes = {"b": sampler.sample_size(64)} | {letter: sampler.sample_size(1024) for letter in "mkn"}
    left, right, result = equation.replace("->", ",").split(",")
    terms = math.prod(sizes[letter] for letter in left if letter not in result)
    operands = [sampler.make_matrix(*map(sizes.get, left))]
    operands.append(sampler.make_matrix(*map(sizes.get, right), terms=terms))
    multiplications = math.prod(sizes[letter] for letter in {*left, *right})
    return lambda a, b: torch.einsum(equation, a, b), operands, multiplications, equation


@register_kind
def int_mm(sampler):
    sampler.dtype = torch.int8
    _, operands, multiplications = mm(sampler)
    # With VNNI, eager leaves its result unwritten if a dimension of size 1 has an unusual stride.
    operands = [
        (tensor.new_empty(tensor.shape) if 1 in tensor.shape else tensor, terms)
        for tensor, terms in operands
    ]
    return lambda a, b: torch._int_mm(a, b), operands, multiplications


@register_kind
def attention(sampler):
    random = sampler.random
    batch, shared_heads, group = (
        sampler.sample_size(8),
        sampler.sample_size(16),
        random.choice((1, 1, 1, 2, 4)),
    )
    keys = sampler.sample_size(2048)
    queries = random.choice((keys, keys, 1, sampler.sample_size(1024)))
    width = random.choice((32, 64, 64, 80, 128, sampler.sample_size(160)))
    order = random.choice(([0, 1, 2, 3], [0, 2, 1, 3]))  # The second is that of projected tokens.
    shapes = [(shared_heads * group, queries), (shared_heads, keys), (shared_heads, keys)]
    operands = [sampler.make_tensor([batch, *shape, width], order=order) for shape in shapes]
    masking = random.choice(("", "", "causal", "causal", "padding", "bias"))
    if masking in ("padding", "bias"):
        operands.append(sampler.make_tensor([batch, 1, queries if masking == "bias" else 1, keys]))
    if masking == "padding":
        operands[-1] = operands[-1][0].bool(), 1
    settings = {"is_causal": masking == "causal", "enable_gqa": group > 1}

    def function(*operands):
        return F.scaled_dot_product_attention(*operands, **settings)

    return function, operands, 2 * batch * shared_heads * group * queries * keys * width, masking


def sample_convolution(sampler, rank):
    random = sampler.random
    groups = random.choice((1, 1, 1, 1, 2, 4, "depthwise", "depthwise"))
    if groups == "depthwise":
        groups, inputs, outputs = sampler.sample_size(512), 1, random.choice((1, 1, 1, 2))
    else:
        inputs, outputs = sampler.sample_size(512 // groups), sampler.sample_size(512 // groups)
    taps, stride = random.choice((1, 1, 2, 3, 3, 3, 3, 5, 7)), random.choice((1, 1, 1, 2, 2, 3))
    dilation = random.choice((1, 1, 1, 1, 2, 3)) if taps > 1 else 1
    reach = dilation * (taps - 1)
    padding = random.choice((0, reach // 2, reach // 2))
    side = sampler.sample_size((8192, 224, 32)[rank - 1]) + reach
    sides = [side + random.choice((0, 0, 0, 3)) for _ in range(rank)]
    order = random.choice([None, None, [0, *range(2, rank + 2), 1]])  # The last is channels last.
    batch, terms = sampler.sample_size(8), inputs * taps**rank
    operands = [
        sampler.make_tensor([batch, groups * inputs, *sides], order=order),
        sampler.make_tensor([groups * outputs, inputs, *[taps] * rank], terms, order),
    ]
    if random.random() < 0.6:
        operands.append(sampler.make_tensor([groups * outputs]))
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    convolve = getattr(F, f"conv{rank}d")
    pixels = math.prod((size + 2 * padding - reach - 1) // stride + 1 for size in sides)
    nondefault_settings = [
        f"{name}={value}" for name, value in settings.items() if value != (name != "padding")
    ]
    multiplications = batch * groups * outputs * pixels * terms
    return (
        lambda *operands: convolve(*operands, **settings),
        operands,
        multiplications,
        *nondefault_settings,
    )


@register_kind
def conv1d(sampler):
    return sample_convolution(sampler, 1)


@register_kind
def conv2d(sampler):
    return sample_convolution(sampler, 2)


@register_kind
def conv3d(sampler):
    return sample_convolution(sampler, 3)


def fill_template(template, terms):
    """Returns random values in the layout of the meta tensor `template`, scaled for `terms`."""
    tensor = torch.empty_strided(template.shape, template.stride(), dtype=template.dtype)
    if tensor.dtype == torch.bool:
        # A padding mask, with a random length for each sequence in the batch.
        lengths = torch.randint(tensor.size(-1), (*tensor.shape[:-1], 1))
        return tensor.copy_(torch.arange(tensor.size(-1)) <= lengths)
    return (
        tensor.normal_(std=terms**-0.5) if tensor.is_floating_point() else tensor.random_(-128, 128)
    )


def describe_tensor(tensor):
    strides = "" if tensor.is_contiguous() else f":{','.join(map(str, tensor.stride()))}"
    return "x".join(map(str, tensor.shape)) + strides


def sample_case(random, kinds, dtypes, max_operations):
    """Samples until a case fits `max_operations`. Four in five get a tenth of that limit."""
    sample = KINDS[random.choice(kinds)]
    [dtype] = random.choices(dtypes, [DTYPES[name] for name in dtypes])
    operation_limit = max_operations / random.choice((1, 10, 10, 10, 10))
    # Keeping the largest of a few samples makes the sizes that matter as common as the tiny ones.
    candidates = []
    while not candidates or random.random() < 0.8:
        sampler = Sampler(random, getattr(torch, dtype))
        function, operands, multiplications, *settings = sample(sampler)
        is_small = all(tensor.numel() <= MAX_ELEMENTS for tensor, _ in operands)
        if (
            is_small
            and 2 * multiplications * EAGER_SLOWDOWN.get(sampler.dtype, 1) <= operation_limit
        ):
            words = [sample.__name__, str(sampler.dtype).removeprefix("torch.")]
            words += [*(describe_tensor(tensor) for tensor, _ in operands), *filter(None, settings)]
            candidates.append(Case(function, operands, " ".join(words), 2 * multiplications))
    case = max(candidates, key=lambda case: case.operations)
    torch.manual_seed(random.getrandbits(32))
    case.args = [fill_template(*operand) for operand in case.args]
    case.is_dynamic = random.random() < 0.15
    return case
