"""Pointwise ops on special values, and how Python numbers are rounded."""

import math
import operator

import pytest
import torch
import torch.nn.functional as F
from agreement import check

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
SPECIAL = [0.0, -0.0, 1, -1, 0.5, -2.5, 3, 7.25, 1e-3, -30, 200, math.inf, -math.inf, math.nan]


def combine_functions(*functions):
    return lambda *args: [function(*args) for function in functions]


def combine_named_functions(names, namespace=torch):
    return combine_functions(*(getattr(namespace, name) for name in names.split()))


def make_all_pairs(values, dtype):
    column = torch.tensor(values).to(dtype)
    return column[:, None], column


def list_extreme_integers(dtype):
    limits = torch.iinfo(dtype)
    return [limits.min or 128, limits.min + 1, -7, -1, 1, 2, 3, 7, 100, limits.max - 1, limits.max]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_exactly_rounded_ops_have_eagers_bits(dtype):
    binary = (
        "add sub mul div copysign eq ne lt le gt ge logical_and logical_or logical_xor heaviside"
    )
    check(combine_named_functions(binary), *make_all_pairs(SPECIAL, dtype), identical=True)
    unary = "neg abs floor ceil trunc round reciprocal square isnan isinf isposinf isneginf signbit"
    check(
        combine_named_functions(f"{unary} nan_to_num logical_not"),
        torch.tensor(SPECIAL).to(dtype),
        identical=True,
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_functions_on_special_values(dtype):
    unary = """exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh
        acosh atanh erf erfc sigmoid sqrt rsqrt sign frac logit deg2rad rad2deg angle"""
    check(combine_named_functions(unary), torch.tensor(SPECIAL).to(dtype))
    binary = """atan2 pow maximum minimum fmax fmin hypot logaddexp logaddexp2 xlogy fmod remainder
        floor_divide"""
    check(combine_named_functions(binary), *make_all_pairs(SPECIAL, dtype))


ACTIVATIONS = """relu relu6 silu mish elu celu selu softplus softsign leaky_relu hardtanh hardswish
    hardsigmoid hardshrink softshrink logsigmoid tanhshrink"""


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_activations_on_special_values(dtype):
    check(combine_named_functions(ACTIVATIONS, F), torch.tensor(SPECIAL).to(dtype))


@pytest.mark.parametrize("name", [*ACTIVATIONS.split(), "gelu", "glu", "tanh", "sigmoid"])
def test_activation_gradients(name):
    kinks = torch.tensor([0, 0.5, -0.5, 1, -1, 3, -3, 6, 25, -25])
    check(
        combine_named_functions(name, F), torch.cat((torch.randn(54) * 3, kinks)).requires_grad_()
    )


def test_tanh_gelu_and_its_gradient():
    check(lambda x: F.gelu(x, approximate="tanh"), (torch.randn(999) * 4).requires_grad_())


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_number_is_rounded_as_eager_rounds_it(dtype):
    def function(x, single):
        s = 0.3337
        tie = x * 0 + s
        arithmetic = x + s, x - s, s - x, x * s, x / s, s / x, x // s, x % s, torch.fmod(x, s)
        with_tensor = x * single, single * x, x + single, x / single, x * -2e5
        comparisons = tie <= s, tie >= s, tie == s, F.threshold(tie, s, 5.0), F.hardshrink(tie, s)
        return arithmetic, with_tensor, comparisons, x.clamp(-s, s), F.leaky_relu(x, s), x**2

    check(function, (torch.randn(1024) * 3).to(dtype), torch.tensor(0.3337), identical=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("mode", ["floor", "trunc"])
def test_rounded_division_of_floats(dtype, mode):
    x, y = (torch.randn(1024) * 3).to(dtype), (torch.randn(1024) / 5).to(dtype)
    check(lambda x, y: torch.div(x, y, rounding_mode=mode), x, y, identical=True)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.5, 4, -3])
def test_powers_by_a_number(exponent):
    check(lambda x: (x**exponent, 2**x), torch.tensor(SPECIAL))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_and_divide(dtype):
    names = "add sub mul floor_divide bitwise_and bitwise_or bitwise_xor maximum minimum lt ge div"
    check(
        combine_named_functions(names),
        *make_all_pairs(list_extreme_integers(dtype), dtype),
        identical=True,
    )
    # Eager crashes on the remainder of the minimum integer by -1.
    check(
        combine_named_functions("remainder fmod"),
        *make_all_pairs(list_extreme_integers(dtype)[1:], dtype),
        identical=True,
    )

    def apply_scalar_ops(x):
        return -x, x.abs(), ~x, x.sign(), x**5, x + 300, x * -3, x > -1, x // 7, x % 5, x * 0.5

    check(apply_scalar_ops, torch.tensor(list_extreme_integers(dtype)).to(dtype), identical=True)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_shifts_by_any_count(dtype):
    values = [-100, -1, 0, 1, 5, 7, 8, 15, 16, 31, 32, 63, 64, 100]
    check(combine_functions(operator.lshift, operator.rshift), *make_all_pairs(values, dtype))


def test_bool_arithmetic():
    def function(a, b):
        return a + b, a * b, a & b, a ^ b, ~a, a > b, a <= b, a.maximum(b), a + 1, a / b, a.sign()

    check(function, *make_all_pairs([0, 1], torch.bool))


def test_promotion_of_every_pair_of_dtypes():
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.bfloat16]
    vectors = [torch.tensor([0, 1, 100, 127]).to(dtype) for dtype in dtypes]
    singles = [torch.tensor(300), torch.tensor(100.01, dtype=torch.float64)]

    def function(vectors, singles):
        others = [*vectors, *singles, 100.01, 356]
        return [(a + b, a < b, torch.where(a > 1, a, vectors[2])) for a in vectors for b in others]

    check(function, vectors, singles, identical=True)


def test_three_operand_ops():
    def function(a, b, c):
        fused = (
            torch.addcmul(a, b, c, value=0.3),
            torch.addcdiv(a, b, c, value=2),
            a.add(b, alpha=3),
        )
        return fused, a.lerp(b, c), a.lerp(b, 0.9), a.clamp(b, c), a.sub(b, alpha=0.1)

    check(function, *(torch.randn(3, 37, requires_grad=True) for _ in range(3)))


def test_reinterpreted_bits():
    def function(x):
        return (x.view(torch.int32) & 0x7F800000).view(torch.float32) * 2, x.view(torch.int32)

    check(function, torch.randn(37), identical=True)


def test_foreach_ops():
    def function(xs, ys, scale):
        torch._foreach_mul_(xs, scale)
        torch._foreach_addcdiv_(xs, ys, torch._foreach_sqrt(torch._foreach_abs(ys)), [0.1, 0.2])
        torch._foreach_maximum_(ys, xs)
        return torch._foreach_norm(xs), torch._foreach_pow(ys, 2.0)

    xs, ys = ([torch.randn(5, 3), torch.randn(40)] for _ in range(2))
    check(function, xs, ys, torch.tensor(0.5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_factories(dtype):
    def function(x):
        ranges = torch.arange(3, 40, 3, dtype=dtype), torch.linspace(4.3, -3, 50, dtype=dtype)
        filled = torch.full((2, 3), 7, dtype=dtype), torch.ones_like(x), x.new_zeros(4)
        return ranges, filled, torch.eye(3, 5, dtype=dtype), x + torch.tensor(2.5)

    check(function, torch.randn(3, 4).t())


@pytest.mark.parametrize(
    "name", ["gammaln", "digamma", "erfcx", "log_ndtr", "i0", "i0e", "i1", "i1e"]
)
def test_special_functions_are_within_one_ulp(name):
    function = combine_named_functions(name, torch.special)
    check(function, torch.tensor([*SPECIAL, 2, -3]))
    x = torch.randn(4, 5000) * torch.tensor([1e-20, 1, 15, 1e6])[:, None]
    [actual], [exact] = torch.compile(function, backend="spotweld")(x), function(x.double())
    torch.testing.assert_close(actual, exact.float(), rtol=2**-23, atol=2**-149, equal_nan=True)
