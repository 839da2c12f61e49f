"""Kinds of program on which fusing compilers have been reported wrong, with the right values."""

import math

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_agrees, assert_identical, check

INF, NAN = math.inf, math.nan


def repeat_values(values, dtype=torch.float32):
    """Repeats `values` to an odd length, so that each is in both a full vector and the tail."""
    return torch.tensor([values[i % len(values)] for i in range(37)], dtype=dtype)


def assert_result(function, inputs, expected, dtype=torch.float32, result_dtype=None):
    """Asserts that `function`, eager and compiled, maps the repeated `inputs` to `expected`."""
    args = [repeat_values(values, dtype) for values in inputs]
    compiled = check(function, *args, identical=True)
    assert_identical(compiled(*args), repeat_values(expected, result_dtype or dtype))


@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (lambda x: x * 0, [2, -2, INF, NAN], [0, -0.0, NAN, NAN]),
        (lambda x: x - x, [2, INF, NAN], [0, NAN, NAN]),
        (lambda x: x / x, [2, 0, INF], [1, NAN, NAN]),
        (lambda x: x + torch.zeros_like(x), [-0.0, 1], [0, 1]),
        (lambda x: 0 - x, [0, -0.0], [0, 0]),
        (lambda x: -x, [0, -0.0], [-0.0, 0]),
        (lambda x: 3 / x.trunc(), [-0.3, 0.3], [-INF, INF]),
        (lambda x: x[:, None].sum(1), [-0.0], [0]),
        (lambda x: x.cumsum(0), [-0.0], [0]),
        (lambda x: x.sqrt().square(), [-1, 4], [NAN, 4]),
        (lambda x: x.relu(), [NAN, -1, 1], [NAN, 0, 1]),
        (lambda x: x.clamp(-1, 1), [NAN, -INF, INF], [NAN, -1, 1]),
        (lambda x: x.clamp(max=torch.full_like(x, NAN)), [1], [NAN]),
        (lambda x: torch.where(~(x < 1), 1.0, 2.0), [NAN, 0], [1, 2]),
        (lambda x: x * 2.0**-125, [2.0**-20], [2.0**-145]),
        (lambda x: (x + 1e8) - 1e8, [1, 9], [0, 8]),
        (lambda x: x * x - 1, [1 + 2.0**-13], [2.0**-12]),
        (lambda x: x - x.half().float(), [2049], [1]),
        (lambda x: x - x.bfloat16().float(), [257], [1]),
        (lambda x: x.int().float(), [2.7, -0.5], [2, 0]),
        (lambda x: x.round(), [0.5, 1.5, -0.5, 2.5], [0, 2, -0.0, 2]),
        (lambda x: x // 0.1, [1, 2], [9, 19]),
        (lambda x: x % -3, [7, -7], [-2, -1]),
        (lambda x: x.expm1() / x, [3e-9, -1e-15], [1, 1]),
    ],
)
def test_float_identities_that_do_not_hold(function, values, expected):
    assert_result(function, [values], expected)


def test_nan_from_either_side_of_max():
    assert_result(
        lambda p, q: p.maximum(q) + p.minimum(q), [[NAN, 1, 2], [0, NAN, 3]], [NAN, NAN, 5]
    )


def test_sixteen_bit_results_are_rounded_after_each_op():
    assert_result(lambda x: (x + 1) + 1, [[256]], [256], torch.bfloat16)
    assert_result(lambda x: (x * 300) / 300, [[300]], [INF], torch.float16)
    assert_result(lambda x, blocked: x + blocked * -2e5, [[1], [0, 1]], [1, -INF], torch.float16)


def test_narrow_integers_wrap_before_they_widen():
    assert_result(lambda p, q: (p + q).int(), [[250], [9]], [3], torch.uint8, torch.int32)
    assert_result(lambda p: p.abs().float(), [[-128]], [-128], torch.int8, torch.float32)
    assert_result(lambda p: p + 1 > p, [[2**31 - 1, 0]], [False, True], torch.int32, torch.bool)


def test_integer_division():
    lowest = -(2**31)
    assert_result(
        lambda p, q: p // q, [[lowest, -7, 7], [-1, 2, -2]], [lowest, -4, -4], torch.int32
    )
    assert_result(lambda p, q: p % q, [[-7, 7], [2, -2]], [1, -1], torch.int64)


@pytest.mark.parametrize("divide", [torch.remainder, torch.fmod, torch.floor_divide])
def test_integer_division_by_zero_raises(divide):
    compiled = check(lambda p, q: divide(p, q), torch.arange(37), torch.full((37,), 6))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(torch.arange(37), torch.arange(37) - 20)


def test_padding_lanes_do_not_fail():
    check(lambda p, q: F.pad(p // q, (3, 3)), torch.arange(37), torch.full((37,), 6))
    check(lambda x, i: F.pad(x[i - 5], (3, 3)), torch.randn(2), torch.full((37,), 6))


def test_a_bad_index_in_a_threaded_kernel_raises():
    table = torch.randn(4, 50_000)
    compiled = check(lambda table, rows: table.abs()[rows], table, torch.tensor([0, 3, 2, 1]))
    with pytest.raises(IndexError):
        compiled(table, torch.tensor([0, 3, 4, 1]))


def test_softmax_at_huge_gain():
    check(lambda x, gain: (x * gain).softmax(1), torch.randn(6, 21), torch.tensor([3.3e12]))


def test_arg_reductions_pick_the_first_tie_and_the_first_nan():
    def find_extrema(x):
        return x.argmax(0), x.argmin(0), x.argmax(1), x.min(1), x.t().argmax()

    votes = torch.randint(3, (45, 70))
    check(find_extrema, votes.int())
    check(find_extrema, (votes - (torch.rand(45, 70) < 0.02).float()).sqrt())
    check(find_extrema, torch.full((45, 70), -INF))


def test_unused_lanes_do_not_win_a_reduction():
    def find_extrema(above, below):
        return above.min(), above.argmin(), below.max(), below.argmax(), (above > 0).all()

    check(find_extrema, (torch.randperm(21) + 30).byte(), (-torch.randperm(21) - 30).char())


def test_long_sums_do_not_drift():
    x = torch.full((1 << 22,), 0.7)
    compiled = check(lambda x: (x.mean(), x.view(-1, 4).mean(0), x.cumsum(0)[-1] / len(x)), x)
    assert all((result - 0.7).abs().max() < 1e-6 for result in compiled(x))


@pytest.mark.parametrize(("scale", "offset"), [(1, 2e5), (1e28, 0), (1e-28, 0)])
def test_spread_at_any_offset_and_scale(scale, offset):
    x = torch.randn(3000) * scale + offset
    actual = check(lambda x: x.std(), x)(x)
    torch.testing.assert_close(actual, x.double().std().float(), rtol=2e-7, atol=0)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_statistics_of_nothing_and_of_one_element():
    def compute_statistics(x):
        return torch.var_mean(x, correction=0), x.var(0), x.mean(0), x.sum(0), x.prod(), x.all()

    check(compute_statistics, torch.zeros(0, 3))
    check(compute_statistics, torch.ones(1, 3))
    check(lambda x: (x.softmax(0), x.argmax(), x.cumsum(0), x.sum(0), x.var()), torch.tensor(2.0))


def test_promotion_in_cat_and_cumsum():
    check(lambda p, q: torch.cat((p, q), 1), torch.randn(3, 5).half(), torch.randn(3, 14))
    check(
        lambda x: torch.ones_like(x, dtype=torch.bool).cumsum(-1, dtype=x.dtype),
        repeat_values([0]).half(),
    )
    check(lambda valid: F.pad(valid.sum(1, dtype=torch.int32), (1, 0)), torch.rand(1, 20_000) < 0.8)


def test_broadcasts():
    check(lambda x, drop: x.masked_fill(drop, -5), torch.randn(3, 5, 32), torch.rand(3, 5, 1) < 0.5)
    check(lambda x: x + x.T, torch.randn(19, 19))

    def scale_both(gain, left, right):
        return left * gain[:, None], (right * gain[:, None]).sum(0)

    check(scale_both, torch.randn(19), torch.randn(19, 33), torch.randn(19, 7))


def test_layouts_are_eagers():
    volume = torch.randn(2, 3, 4, 3, 4).contiguous(memory_format=torch.channels_last_3d)
    check(lambda x: (F.interpolate(x, (6, 5, 9)), F.interpolate(x, scale_factor=2.0)), volume)
    image = torch.randn(2, 6, 4, 5).contiguous(memory_format=torch.channels_last)
    check(lambda x: (x * 2).as_strided((2, 6, 10), (120, 1, 12)) - 1, image)


@pytest.mark.parametrize("dynamic", [False, True])
def test_layouts_that_fake_tensors_get_wrong(dynamic):
    def apply_ops(x, row):
        normalized = F.batch_norm(x, None, None, training=True)
        return x // row, (x // row).contiguous(), (2**x).sin(), x.copysign(row), normalized.relu()

    check(apply_ops, torch.randn(4, 5, 3).permute(2, 0, 1), torch.randn(5), dynamic=dynamic)


def test_addcmul_in_place_does_not_overflow_in_between():
    large = repeat_values([300, 0.3], torch.float16)
    check(lambda x, g: x.addcmul_(g, g, value=0.001), large, large, identical=True)


def shift_history(history, newest):
    history[1:] = history[:-1].clone()
    history[0] = newest[0]
    return history.sum(0)


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)
    return old


def smooth(u, _):
    u[1:-1] = 0.5 * (u[2:] + u[:-2])


def transpose_in_place(a, b):
    a.copy_(a.t() + b)
    return a[1:]


def write_and_return_a_copy(table, patch):
    merged = table.slice_scatter(patch[:, :3], dim=1, start=2, end=5)
    table.copy_(merged)
    return merged


def update_repeated_row(x, _):
    x[[1, 1, 1]] += 2 * x[[1, 1, 1]]
    return x


@pytest.mark.parametrize(
    "function",
    [
        shift_history,
        swap,
        smooth,
        transpose_in_place,
        write_and_return_a_copy,
        update_repeated_row,
        lambda a, b: (a.clone(), a.clone(), a + 0, a * 1, a.float(), torch.cat([b]), b.roll(0)),
        lambda a, b: (F.dropout(a, training=False), (joined := torch.cat((a, b))), joined * joined),
    ],
)
def test_mutation_and_aliasing(function):
    check(function, torch.randn(40, 40), torch.randn(40, 40))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("first_gap", [40, 5])
def test_inputs_that_overlap_otherwise_than_when_traced(dtype, first_gap):
    def double_and_add(a, b):
        a.mul_(2)
        return a + b

    compiled = torch.compile(double_and_add, backend="spotweld")
    for gap in (first_gap, 7, 0, 40):
        actual_memory, expected_memory = (torch.arange(80.0).to(dtype) for _ in range(2))
        actual = compiled(actual_memory[:37], actual_memory[gap : gap + 37])
        expected = double_and_add(expected_memory[:37], expected_memory[gap : gap + 37])
        torch.testing.assert_close((actual, actual_memory), (expected, expected_memory))


@pytest.mark.parametrize("training", [False, True])
def test_random_numbers_are_eagers(training):
    def add_noise(x):
        torch.rand(5)
        return x + torch.rand(x.shape) + torch.randn_like(x), F.dropout(x, 0.3), torch.rand(5)

    x = torch.randn(7, 9).t().requires_grad_(training)
    check(add_noise, x, library="rand randn_like bernoulli_like")


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: x.clone().bernoulli_(0.4),
        lambda x: x.clone().uniform_(),
        lambda x: x.clone().normal_(),
        lambda x: x.clone().exponential_(),
        lambda x: F.dropout2d(x[None, :, :, None], 0.4),
        lambda x: F.alpha_dropout(x, 0.4, training=True),
        lambda x: F.gumbel_softmax(x),
        lambda x: torch.bernoulli(x.sigmoid()),
        lambda x: torch.multinomial(x.softmax(1), 1),
    ],
)
def test_draws_into_a_transposed_tensor(draw):
    assert_agrees(torch.compile(draw, backend="spotweld"), draw, [torch.randn(7, 9).t()])


def test_an_expanded_gradient_through_slice_scatter():
    canvas, patch = (torch.randn(3, rows, 17, requires_grad=True) for rows in (10, 4))
    check(lambda canvas, patch: canvas.slice_scatter(patch, 1, 0, 4).sum(1), canvas, patch)


def test_cumprod_gradient_at_a_zero():
    keep = torch.rand(3, 9, 20)
    keep[:, 5] = 0
    check(lambda keep: keep.cumprod(1).sum(), keep.requires_grad_())


def test_a_recomputed_value_equals_the_saved_minimum():
    args = [torch.randn(24, 19, requires_grad=True) for _ in range(2)]
    check(lambda rise, run: rise.atan2(run).amin(1), *args)


def test_every_value_used_twice():
    def iterate_pair(u, v):
        for _ in range(24):
            u, v = 0.7 * (u + v), (u * v).cos()
        return u - v

    check(iterate_pair, torch.randn(5, requires_grad=True), torch.randn(5, requires_grad=True))


def test_a_chain_deeper_than_the_recursion_limit():
    def iterate_affine(x):
        for _ in range(600):
            x = x * 0.999 + 0.001
        return x

    check(iterate_affine, torch.randn(11), identical=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_returned_view_of_a_modified_input_that_starts_inside_its_storage(dynamic):
    def shift_rows(x):
        x[1:] = x[:-1].clone()
        return x.unflatten(1, (-1, 2))

    actual_input, expected_input = (torch.arange(51.0)[3:].view(6, 8) for _ in range(2))
    result = torch.compile(shift_rows, backend="spotweld", dynamic=dynamic)(actual_input)
    assert result.equal(shift_rows(expected_input))
    assert result.data_ptr() == actual_input.data_ptr()


def test_index_fill_keeps_the_layout():
    check(lambda x, rows: x.index_fill(0, rows, 2), torch.randn(9, 7).t(), torch.tensor([1, 4]))


def test_the_stride_of_a_dimension_of_size_one_can_decide_the_layout():
    check(
        lambda x, y: x * y, torch.randn(5, 1), torch.randn(10)[::2].view(5, 1, 1).permute(2, 1, 0)
    )


def test_a_new_tensor_whose_elements_overlap():
    def fill_and_add(x):
        return torch.empty_strided((3, 4), (0, 1)).fill_(2) + x

    assert_agrees(
        torch.compile(fill_and_add, backend="spotweld"), fill_and_add, [torch.randn(3, 4)]
    )


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
@pytest.mark.parametrize("scan", [torch.cumsum, lambda x, dim: x.cummax(dim)[0]])
def test_a_scan_along_dimensions_that_were_flattened(order, scan):
    def scan_flattened(x, y):
        z = x * y
        return z, scan(z.flatten(1), 1).unflatten(1, (5, 12)) + y

    x = torch.randint(-9, 9, (7, 5, 12)).float().permute(order).contiguous().permute(order)
    check(scan_flattened, x, torch.randint(1, 4, (7, 5, 1)).float(), identical=True)


SYMBOLIC_OVERLAP_LIMIT = pytest.mark.xfail(
    torch.__version__ >= "2.14",
    reason="AOTAutograd 2.14 recurses forever on overlapping inputs of symbolic sizes",
    raises=torch._dynamo.exc.BackendCompilerFailed,
)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=SYMBOLIC_OVERLAP_LIMIT)])
def test_inputs_that_overlap_in_a_storage_of_another_size(dynamic):
    def write_column(matrix, column):
        column[0] = 1
        return matrix.relu()

    compiled = torch.compile(write_column, backend="spotweld", dynamic=dynamic)
    for rows, spare in ((9, 40), (9, 0), (30, 7)):
        memories = torch.randn(3 + rows * 5 + spare).repeat(2, 1).unbind()
        results = []
        for run, memory in zip((compiled, write_column), map(torch.clone, memories), strict=True):
            matrix = memory[3 : 3 + rows * 5].view(rows, 5)
            results.append((run(matrix.detach(), matrix[:, :1].detach()), memory))
        torch.testing.assert_close(*results, rtol=0, atol=0)
