"""Fusion and NaN test patterns from CINN, TorchScript and nvFuser, restated in PyTorch.

CASES      (name, fn, make_inputs, upstream_expected_kernel_count or None)
NAN_CASES  (name, fn, make_inputs, upstream_promotes or None, promotion_is_safe)

make_inputs(device="cpu") returns a fresh, seeded tuple; call fn(*make_inputs()).

Counts: "cinn_*" is the number of generated kernels upstream asserts. "ts_*" is the
number of fusion groups plus pointwise ops left outside them; matmuls are not counted.
None means upstream checks values only. A count is upstream's result, not an optimum.
Paddle writes out transposed and expanded results, so those end in .contiguous() here.

NAN_CASES: "promotion" swaps the first amax/amin that fn calls for one that skips NaN. It is safe
if no input can change any output, all NaNs counting as equal. For "nv_*" upstream_promotes is
asserted by an upstream test; for the rest it was worked out from nvFuser's source, not run. Each
unsafe case's own make_inputs() is a witness.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import amax, amin

NAN, INF = float("nan"), float("inf")


def _draw(sampler, shapes, dtype, then):
    def make_inputs(device="cpu"):
        if str(device) == "meta":
            ts = [torch.empty(s, dtype=dtype, device="meta") for s in shapes]
        else:
            g = torch.Generator().manual_seed(0)
            ts = [sampler(s, generator=g).to(device, dtype) for s in shapes]
        return tuple(then(*ts) if then else ts)

    return make_inputs


def sample_uniform(*shapes, dtype=torch.float32, then=None):
    return _draw(torch.rand, shapes, dtype, then)


def sample_normal(*shapes, dtype=torch.float32, then=None):
    return _draw(torch.randn, shapes, dtype, then)


def expand_contiguous(t, *shape):
    return t.expand(shape).contiguous()


def permute_contiguous(t, *order):
    return t.permute(order).contiguous()


CASES = []
# Inputs of 16 MiB and more.
LARGE_CASES = {"cinn_h_unrelated_large_adds", "cinn_a_batch_norm", "cinn_a_permute_tree"}


def add_case(name, make_inputs, count, fn=None):
    def register(f):
        CASES.append((name, f, make_inputs, count))
        return f

    return register(fn) if fn else register


# ---- CINN: horizontal fusion ---------------------------------------------------------
S = (128, 32, 16)
add_case(
    "cinn_h_map_map_unrelated",
    sample_uniform((32, 32, 128), (32, 1, 32, 128)),
    1,
    lambda p, q: ((p + 1).sqrt(), (q / 2).exp()),
)
add_case(
    "cinn_h_map_reduce_unrelated",
    sample_uniform(S, S),
    1,
    lambda p, q: ((p + 1).sqrt(), (q / 2).sum((1, 2), keepdim=True)),
)
add_case(
    "cinn_h_reduce_reduce_unrelated",
    sample_uniform(S, S),
    1,
    lambda p, q: ((p + 1).mean((1, 2)).sqrt(), (q / 2).sum((1, 2), keepdim=True)),
)
add_case(
    "cinn_h_map_map_shared",
    sample_uniform(S),
    1,
    lambda p: (
        permute_contiguous((p + 1).sqrt(), 1, 0, 2),
        permute_contiguous((p / 2).exp(), 2, 1, 0),
    ),
)
# In the next two, upstream's inputs overflow exp() to inf everywhere; scaled down here.
add_case(
    "cinn_h_map_reduce_shared",
    sample_uniform(S, then=lambda p: [p / 64]),
    1,
    lambda p: (
        permute_contiguous((p + 1).sqrt(), 1, 0, 2),
        (p / 2).sum((1, 2), keepdim=True).exp(),
    ),
)
add_case(
    "cinn_h_reduce_reduce_shared",
    sample_uniform((4, 64, 32, 16), then=lambda p: [p / 64]),
    1,
    lambda p: (amax((p + 1).permute(2, 3, 0, 1), (0, 1)), (p / 2).sum((2, 3), keepdim=True).exp()),
)
add_case(
    "cinn_h_unrelated_large_adds",
    sample_uniform(*[(256, 512, 16, 16)] * 4),
    2,
    lambda p, q, r, s: (p + q, r + s),
)
add_case(
    "cinn_h_sibling_sums",
    sample_uniform((2, 2, 3)),
    1,
    lambda p: tuple(p.sum(0, keepdim=True).reshape(6) for _ in range(2)),
)
# Upstream's input truncates to all zeros; scaled here so that a wrong index shows.
add_case(
    "cinn_h_twenty_slice_cats",
    sample_uniform((20,), then=lambda p: [(p * 1000).long()]),
    1,
    lambda p: tuple(torch.cat([p.narrow(0, k, 1) + 1, p.new_full((1,), k)]) for k in range(20)),
)
add_case(
    "cinn_h_sum_times_sumsq_2024",
    sample_normal((256, 128), dtype=torch.bfloat16),
    1,
    lambda p: p.sum(-1) * (p * p).sum(-1),
)

# ---- CINN: reduce fusion -------------------------------------------------------------
S = (32, 32, 128)
add_case(
    "cinn_r_max_expand_sum", sample_uniform(S), 1, lambda p: amax(p, -1).expand(128, 32, 32).sum(0)
)
add_case(
    "cinn_r_max_expand", sample_uniform(S), 1, lambda p: expand_contiguous(amax(p, -1), 128, 32, 32)
)
add_case("cinn_r_map_max_map", sample_uniform(S), 1, lambda p: amax(p + 1, -1) / 3.0)


@add_case("cinn_r_second_extent_differs", sample_uniform(S), 2)
def second_extent_differs(p):
    top = amax(p, -1)
    return (top * 2 + top / 2).expand(96, 32, 32).sum(0)


add_case(
    "cinn_r_full_max_reshape",
    sample_uniform((8, 16, 32)),
    1,
    lambda p: amax(p, (0, 1, 2)).reshape(1),
)
# Scaled for the same reason as above.
add_case(
    "cinn_r_int32_max",
    sample_uniform((3, 128, 96), then=lambda p: [p * 1000]),
    1,
    lambda p: amax(p.int(), 2),
)
add_case(
    "cinn_r_nested_reduce_axes",
    sample_uniform((64, 128, 96)),
    2,
    lambda p: (amax(p, 2), p.sum((1, 2))),
)
add_case(
    "cinn_r_outer_max_partial_expand",
    sample_uniform((64, 128, 96)),
    1,
    lambda p: expand_contiguous(amax(p, (0, 1)), 128, 96),
)
add_case(
    "cinn_r_unit_reduce_axis",
    sample_uniform((1, 32, 8)),
    None,
    lambda p: (amax(p + 1, 0), amax(p * 2, 2)),
)


# ---- CINN: anchor fusion -------------------------------------------------------------
@add_case("cinn_a_pointwise_tree", sample_uniform((32, 32, 128)), 1)
def pointwise_tree(p):
    root = p * 3
    left, right = root + 1, root.exp()
    return left.sqrt(), left.ceil(), root - 2, right.log(), right.sign()


@add_case("cinn_a_permute_tree", sample_uniform((16, 32, 64, 128)), None)
def permute_tree(p):
    root = p.permute(2, 0, 1, 3)
    bumped = root + 1
    return (
        permute_contiguous(root, 3, 1, 0, 2),
        (bumped / 3).contiguous(),
        permute_contiguous(bumped, 0, 2, 3, 1),
    )


@add_case("cinn_a_sum_then_row_and_expand", sample_uniform((32, 64, 128)), 1)
def sum_then_row_and_expand(p):
    total = p.sum(0)
    return total[0].clone(), expand_contiguous(total, 32, 64, 128)


@add_case("cinn_a_slice_expand_both_orders", sample_uniform((16, 32, 128)), 1)
def slice_expand_both_orders(p):
    t = p + 1
    return expand_contiguous(t[0], 16, 32, 128), t.expand(8, 16, 32, 128)[0].clone()


@add_case("cinn_a_three_outer_reductions", sample_uniform((32, 64, 128)), 1)
def three_outer_reductions(p):
    t = p + 2
    top = amax(t, 0)
    return t.sum(0), top - 4, top.expand_as(p).sum(0)


@add_case("cinn_a_map_and_full_max", sample_uniform((32,)), 1)
def map_and_full_max(p):
    t = p + 1
    return t, amax(t, 0)


@add_case("cinn_a_four_way_fanout", sample_uniform((16, 32, 64), (16, 32, 64)), 1)
def four_way_fanout(p, q):
    t = (p + 1) + q * 2
    return (
        t,
        permute_contiguous(t, 1, 0, 2),
        expand_contiguous(t[0], *t.shape),
        amax(t, 0).expand_as(t).sum(0),
    )


@add_case("cinn_a_recompute_into_slices", sample_uniform((8, 16, 32, 128)), 2)
def recompute_into_slices(p):
    t = p + 1
    return t[0].sum(0), amax(t[0, 0], -1)


# Training mode. Upstream's layer also updates running statistics; that is left out.
add_case(
    "cinn_a_batch_norm",
    sample_uniform((128, 2048, 7, 7), (2048,), (2048,)),
    1,
    lambda p, gain, shift: F.batch_norm(p, None, None, gain, shift, training=True),
)
add_case(
    "cinn_a_uneven_split",
    sample_uniform((1, 3, 192, 288)),
    None,
    lambda p: tuple(part.clone() for part in (p * 2).split([2, 1], 1)),
)


@add_case("cinn_a_row_and_column_max", sample_uniform((4, 256, 16, 16), dtype=torch.float16), 2)
def row_and_column_max(p):
    t = p * 2
    return t, amax(t, 2, keepdim=True), amax(t, 3, keepdim=True)


@add_case("cinn_a_reshaped_leaf", sample_uniform((1, 3, 1, 16, 1, 32, 1)), 1)
def reshaped_leaf(p):
    t = p * 2
    return t, (t + 2).reshape(1, 6, 1, 8, 1, 4, 1, 8, 1)


# ---- CINN: trivial fusion (upstream runs these with dynamic shapes) -------------------
S = (32, 32, 128)
add_case(
    "cinn_t_map_transpose_reshape",
    sample_uniform(S),
    None,
    lambda p: (p * 2 + 1).relu().transpose(1, 2).reshape(-1, 128),
)
add_case(
    "cinn_t_slices_cat",
    sample_uniform(S, S),
    None,
    lambda p, q: torch.cat([(t * 2)[..., :64] for t in (p, q)], -1),
)
add_case(
    "cinn_t_gather_nd",
    sample_uniform((2, 3, 2), then=lambda p: [p, torch.tensor([[0, 1]], device=p.device)]),
    None,
    lambda p, at: (p * 2)[at[:, 0], at[:, 1]],
)
add_case("cinn_t_outer_add", sample_uniform((32, 1), (1, 32)), None, lambda p, q: p + q)
add_case(
    "cinn_t_size_cat_2024",
    sample_uniform((1,), (1,), (32, 32, 32)),
    None,
    lambda p, q, r: torch.cat(
        [r.new_full((1,), r.shape[0], dtype=torch.int64), p.long(), q.long()]
    ),
)


@add_case("cinn_t_broadcast_tree", sample_uniform((32,), (32,), (32,)), None)
def broadcast_tree(p, q, r):
    """Group-norm-backward fragment whose channel count is a broadcast of three sizes."""
    channels = sum(t.reshape(-1, 32) for t in (p, q, r)).numel()
    tenth = p.new_full((20, channels, 8, 24), 0.1)
    grad = ((tenth > 0).float() * tenth).reshape(20, 32, -1, 8, 24)
    inv_std = (1 / (p.new_full((20, 32, 1, 1, 1), 0.1) + 1e-5)).sqrt()
    weighted = grad * q.reshape(32, -1, 1, 1)
    scaled = inv_std * weighted
    first = scaled.sum((2, 3, 4), keepdim=True)
    second = (first * torch.full_like(grad, 0.1) * weighted).sum((2, 3, 4), keepdim=True)
    return grad, inv_std, second, first, scaled


# ---- TorchScript: chunk, concat, LSTM ------------------------------------------------
def multiply_all(parts):
    out = parts[0]
    for part in parts[1:]:
        out = out * part
    return out


def sum_all(parts):
    return sum(parts[1:], parts[0])


@add_case("ts_chunk3_muladd", sample_normal((10, 6)), 1)
def chunk3_muladd(p):
    parts = p.chunk(3, 1)
    return parts[0] * parts[1] + parts[2]


for _dim, (_tag, _make) in itertools.product(
    range(3),
    [
        ("unit", sample_normal((4, 4, 4))),
        ("dense", sample_normal((12, 8, 16))),
        ("strided", sample_normal((12, 8, 16), then=lambda p: [p.transpose(1, 2)])),
    ],
):
    add_case(
        f"ts_chunk4_dim{_dim}_{_tag}", _make, 1, (lambda d: lambda p: sum_all(p.chunk(4, d)))(_dim)
    )

add_case(
    "ts_chunk_after_add",
    sample_normal((4, 4), (4, 4)),
    1,
    lambda p, q: multiply_all((p + q).chunk(2, 1)),
)
add_case(
    "ts_chunk_after_add_transposed",
    sample_normal((4, 4), (4, 4), then=lambda p, q: [p.t(), q]),
    None,
    lambda p, q: multiply_all((p + q).chunk(2, 1)),
)
add_case("ts_chunk_after_square", sample_normal((2,)), 1, lambda p: multiply_all((p * p).chunk(2)))
add_case(
    "ts_chunk_after_cube", sample_normal((2,)), 1, lambda p: multiply_all((p * p * p).chunk(2))
)
add_case(
    "ts_chunk_three_tensors",
    sample_normal((5, 2, 3), (5, 6, 3), (10, 2, 3), (5, 2, 6)),
    1,
    lambda base, p, q, r: sum_all((base, *p.chunk(3, 1), *q.chunk(2, 0), *r.chunk(2, 2))),
)
add_case(
    "ts_cat_sum_and_product",
    sample_normal((3, 20), (3, 20)),
    1,
    lambda p, q: torch.cat([p + q, p * q]),
)
add_case(
    "ts_cat_must_not_broadcast",
    sample_normal((2, 4), (1, 4)),
    1,
    lambda p, q: torch.cat([p + 2 * p + p**2, q + 4 * q + q**3]),
)
# One group plus a separate add in graph_fuser.cpp, where a cat has to end its group.
add_case(
    "ts_cat_then_add",
    sample_normal((2, 2), (2, 2), (4, 2)),
    2,
    lambda p, q, r: torch.cat([p + q, p - q]) + r,
)


def apply_gates(pre, cell):
    input_gate, forget_gate, candidate, output_gate = pre.chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


STATE = [(3, 10), (3, 20), (3, 20), (80, 10), (80, 20)]
LSTM = sample_normal(*STATE, (80,), (80,))


@add_case("ts_lstm", LSTM, 1)
def lstm(inp, hid, cell, w_inp, w_hid, b_inp, b_hid):
    return apply_gates(inp @ w_inp.T + hid @ w_hid.T + b_inp + b_hid, cell)


add_case("ts_lstm_cat", LSTM, 1, lambda *args: torch.cat(lstm(*args)))


@add_case("ts_milstm", sample_normal(*STATE, *[(80,)] * 4), 1)
def milstm(inp, hid, cell, w_inp, w_hid, k_both, k_inp, k_hid, shift):
    u, v = inp @ w_inp.T, hid @ w_hid.T
    return apply_gates(k_both * u * v + k_inp * u + k_hid * v + shift, cell)


def make_gate_function(order):
    def multiply_gates(inp, hid, cell, w_inp, w_hid, b_inp, b_hid):
        terms = (inp @ w_inp.T, hid @ w_hid.T, b_inp, b_hid)
        return multiply_all(sum_all([terms[k] for k in order]).chunk(4, 1))

    return multiply_gates


for _order in itertools.permutations(range(4)):
    add_case("ts_gate_order_" + "".join(map(str, _order)), LSTM, 1, make_gate_function(_order))

# ---- Not upstream tests: graphs that break TorchScript's chunk reuse -----------------
add_case(
    "extra_chunks_used_in_reverse",
    sample_normal((4, 6), (4, 3)),
    None,
    lambda p, q: (p.chunk(2, 1)[0] - p.chunk(2, 1)[1]) * p.chunk(2, 1)[1] / p.chunk(2, 1)[0] + q,
)
add_case(
    "extra_chunks_on_two_dims",
    sample_normal((2, 2)),
    None,
    lambda p: multiply_all(p.chunk(2, 0)) + multiply_all(p.chunk(2, 1)),
)
add_case(
    "extra_chunks_of_two_counts",
    sample_normal((4, 4)),
    None,
    lambda p: multiply_all(p.chunk(2, 1)) + multiply_all(p.chunk(4, 1)),
)
add_case(
    "extra_chunk_ragged",
    sample_normal((4, 7)),
    None,
    lambda p: tuple(part * 2 for part in (p + 1).chunk(3, 1)),
)


# ---- NaN cases -----------------------------------------------------------------------
def _insert_one_nan(x, y, z):
    x[0, 1] = NAN
    return x, y, z


def _insert_edge_cases(x, y, z):
    x[0, 1] = NAN  # one NaN
    x[1] = NAN  # nothing but NaN
    x[2, 0], x[2, 5] = INF, NAN  # NaN beside +inf
    x[3, 0], x[3, 5] = INF, -INF  # no NaN, though the sum is NaN
    x[4] = -INF  # fully masked row
    x[5] = -x[5].abs()
    x[5, 0], x[5, 7] = 1, NAN  # largest number is exactly 1
    x[6] = -x[6].abs()
    x[6, 0], x[6, 7] = 0, NAN  # largest number is exactly 0
    x[7, -1] = NAN  # NaN in the last lane
    y[0, 1] = -1  # y > 0 masks out row 0's NaN
    return x, y, z


ONE_NAN = sample_normal(*[(32, 32)] * 3, then=_insert_one_nan)  # what upstream feeds its tests
ROWS = sample_normal(*[(32, 32)] * 3, then=_insert_edge_cases)
ALL = (0, 1)
NAN_CASES = []


def add_nan_case(name, make_inputs, promotes, safe, fn=None):
    def register(f):
        NAN_CASES.append((name, f, make_inputs, promotes, safe))
        return f

    return register(fn) if fn else register


def reduce_max(t):
    return amax(t, 1, keepdim=True)


def reduce_sum(t):
    return t.sum(1, keepdim=True)


def normalize_rows(t):
    return t / reduce_sum(t)


# The eleven FMinFMaxPromotionTest cases.
add_nan_case("nv_BasicMaxSum", ONE_NAN, True, True, lambda x, y, z: amax(x, ALL) + x.sum())
add_nan_case("nv_MaxSumDifferentAxes", ONE_NAN, False, False, lambda x, y, z: amax(x, 0) + x.sum(1))
add_nan_case(
    "nv_MaxSumDifferentTensorViews", ONE_NAN, False, False, lambda x, y, z: amax(x, 0) + y.sum(0)
)
add_nan_case(
    "nv_MaxSumSameAxesUnary",
    ONE_NAN,
    True,
    True,
    lambda x, y, z: amax(x, ALL).abs() + x.sum().abs(),
)
add_nan_case(
    "nv_MaxSumSameAxesBinary",
    ONE_NAN,
    True,
    True,
    lambda x, y, z: (amax(x, ALL) + y) + (x.sum() + z),
)
add_nan_case(
    "nv_MultiStageRepair", ONE_NAN, False, True, lambda x, y, z: amax(x, ALL) + x.sum(1).sum(0)
)
add_nan_case(
    "nv_WrongBroadcast", ONE_NAN, False, False, lambda x, y, z: amax(x, 1)[None] + reduce_sum(x)
)


@add_nan_case("nv_Normalization", ONE_NAN, True, True)
def nv_normalization(x, y, z):
    t = (reduce_max(x) + x).sum(1)
    return t[:, None] + t


add_nan_case(
    "nv_NormalizationUnaryBinary",
    ONE_NAN,
    True,
    True,
    lambda x, y, z: (amax(x, 0).abs()[None] + x).sum(0)[None] + y,
)


@add_nan_case("nv_NormalizationDifferentAxes", ONE_NAN, False, False)
def nv_normalization_other_axis(x, y, z):
    t = amax(x, 0)[None] + x
    return t.sum(1)[None] + t


# Either reduction may be promoted, but never both.
add_nan_case(
    "nv_SiblingReduction", ONE_NAN, True, True, lambda x, y, z: amax(x, ALL) + amin(x, ALL)
)

# Safe, and upstream promotes.
add_nan_case(
    "ok_softmax", ROWS, True, True, lambda x, y, z: normalize_rows((x - reduce_max(x)).exp())
)
add_nan_case(
    "ok_softmin",
    ROWS,
    True,
    True,
    lambda x, y, z: normalize_rows((amin(x, 1, keepdim=True) - x).exp()),
)


@add_nan_case("ok_log_softmax", ROWS, True, True)
def log_softmax(x, y, z):
    t = x - reduce_max(x)
    return t - reduce_sum(t.exp()).log()


@add_nan_case("ok_mask_before_softmax", ROWS, True, True)
def mask_before_softmax(x, y, z):
    t = x.masked_fill(y < 0, -INF)
    return normalize_rows((t - reduce_max(t)).exp())


add_nan_case(
    "ok_mask_by_multiplying",
    ROWS,
    True,
    True,
    lambda x, y, z: normalize_rows((x - reduce_max(x)).exp() * (y > 0)),
)
add_nan_case(
    "ok_times_zero_unless_folded",
    ROWS,
    True,
    True,
    lambda x, y, z: reduce_max(x) + reduce_sum(x * 0),
)
add_nan_case(
    "ok_compare_with_nan_sum", ROWS, True, True, lambda x, y, z: reduce_max(x) > reduce_sum(x)
)

# Safe, but upstream declines.
add_nan_case(
    "miss_repair_from_ancestor",
    ROWS,
    False,
    True,
    lambda x, y, z: reduce_max(x.abs()) + reduce_sum(x),
)
add_nan_case(
    "miss_repair_through_transpose", ROWS, False, True, lambda x, y, z: amax(x, 1) + x.t().sum(0)
)
add_nan_case("miss_repair_by_wider_sum", ROWS, False, True, lambda x, y, z: amax(x, 1) + x.sum())
add_nan_case(
    "miss_clamp_in_softmax",
    ROWS,
    False,
    True,
    lambda x, y, z: normalize_rows((x - reduce_max(x)).clamp(-80, 0).exp()),
)


@add_nan_case("miss_guarded_logsumexp", ROWS, False, True)
def guarded_logsumexp(x, y, z):
    top = reduce_max(x)
    top = torch.where(top.isinf(), 0.0, top)
    return reduce_sum((x - top).exp()).log() + top


# Unsafe, and upstream declines.
add_nan_case("no_plain_max", ROWS, False, False, lambda x, y, z: amax(x, 1))
add_nan_case("no_shift_only", ROWS, False, False, lambda x, y, z: x - reduce_max(x))
add_nan_case("no_absmax_scaling", ROWS, False, False, lambda x, y, z: x / reduce_max(x.abs()))
add_nan_case(
    "no_where_scrubs_repair",
    ROWS,
    False,
    False,
    lambda x, y, z: reduce_max(x) + reduce_sum(torch.where(x.isnan(), 0.0, x)),
)
add_nan_case(
    "no_where_after_exp",
    ROWS,
    False,
    False,
    lambda x, y, z: normalize_rows(torch.where(y > 0, (x - reduce_max(x)).exp(), 0.0)),
)
add_nan_case(
    "no_sum_of_a_slice", ROWS, False, False, lambda x, y, z: reduce_max(x) + reduce_sum(x[:, :-1])
)


@add_nan_case("no_softmax_returning_max", ROWS, False, False)
def softmax_returning_max(x, y, z):
    top = reduce_max(x)
    return normalize_rows((x - top).exp()), top


# Unsafe, yet the upstream analysis promotes.
for _name, _scrub in [
    ("compare", lambda t: (t > 0).float()),
    ("isnan", lambda t: t.isnan().float()),
    ("signbit", lambda t: t.signbit().float()),
    ("int_cast", lambda t: t.int().float()),
    ("bool_cast", lambda t: t.bool().float()),
    ("pow_zero_exponent", lambda t: t ** torch.zeros_like(t)),
    ("pow_unit_base", lambda t: torch.ones_like(t) ** t),
    ("fmax", lambda t: torch.fmax(t, torch.zeros_like(t))),
]:
    add_nan_case(
        f"bug_{_name}_before_sum",
        ROWS,
        True,
        False,
        (lambda f: lambda x, y, z: reduce_max(x) + reduce_sum(f(x)))(_scrub),
    )

add_nan_case(
    "bug_compare_after_sum", ROWS, True, False, lambda x, y, z: reduce_max(x) * (reduce_sum(x) != 0)
)
add_nan_case(
    "bug_fmax_as_join", ROWS, True, False, lambda x, y, z: torch.fmax(reduce_max(x), reduce_sum(x))
)
add_nan_case(
    "bug_max_to_the_sum", ROWS, True, False, lambda x, y, z: reduce_max(x) ** reduce_sum(x)
)
add_nan_case(
    "bug_sum_to_the_max", ROWS, True, False, lambda x, y, z: reduce_sum(x) ** reduce_max(x)
)
add_nan_case("bug_any_as_repair", ROWS, True, False, lambda x, y, z: amax(x, 1) + (x != 0).any(1))
add_nan_case("bug_count_ties", ROWS, True, False, lambda x, y, z: (x == reduce_max(x)).sum(1))
add_nan_case(
    "bug_amax_gradient",
    ROWS,
    True,
    False,
    lambda x, y, z: normalize_rows((x == reduce_max(x)).float()),
)
add_nan_case(
    "bug_all_nan_row_turns_neg_inf",
    ROWS,
    True,
    False,
    lambda x, y, z: reduce_max(x).isneginf() | (reduce_sum(x) > 0),
)
# These two use only arithmetic that propagates NaN.
add_nan_case(
    "bug_broadcast_along_other_axis",
    ONE_NAN,
    True,
    False,
    lambda x, y, z: (x - amax(x, 1)[None]).exp().sum(1),
)
add_nan_case(
    "bug_max_and_min_vouch_for_each_other",
    ROWS,
    True,
    False,
    lambda x, y, z: ((amax(x, 1) - amin(x, 1))[:, None] * y).sum(1),
)

# More NaN-dropping PyTorch ops; nvFuser's result would depend on how they decompose.
for _name, _scrub in [
    ("sign", torch.sign),
    ("nan_to_num", torch.nan_to_num),
    ("copysign", lambda t: torch.copysign(torch.ones_like(t), t)),
    ("hypot_inf", lambda t: 1 / torch.hypot(t, torch.full_like(t, INF))),
    ("heaviside", lambda t: torch.heaviside(t, torch.zeros_like(t))),
]:
    add_nan_case(
        f"torch_{_name}_before_sum",
        ROWS,
        None,
        False,
        (lambda f: lambda x, y, z: reduce_max(x) + reduce_sum(f(x)))(_scrub),
    )
add_nan_case("torch_nansum", ROWS, None, False, lambda x, y, z: amax(x, 1) + x.nansum(1))
add_nan_case("torch_variance_repairs", ROWS, None, True, lambda x, y, z: amax(x, 1) + x.var(1))
