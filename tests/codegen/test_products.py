"""Matrix products, attention and convolution: every schedule, dtype and layout, against eager."""

import platform
import re
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_agrees, check, copy_inputs
from guard_pages import copy_next_to_guard_page
from observation import list_kernels, record_compilations
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import spotweld
from spotweld.codegen.cpu import generate
from spotweld.codegen.cpu.generate import HostTarget
from spotweld.codegen.cpu.products import microkernel, multiplying
from spotweld.codegen.cpu.products.blocking import Blocking, Form, Method
from spotweld.codegen.cpu.products.planning import plan_blocks
from spotweld.codegen.cpu.tuning import get_tuning
from spotweld.codegen.machine import DOT_FEATURES, Caches, Machine, get_host_machine
from spotweld.frontend.lowerings import products
from spotweld.graph.nodes import Call, Product
from spotweld.index.algebra import substitute
from spotweld.index.expr import get_variables, hint
from spotweld.index.shapes import estimate_stride, estimate_volume

attend = F.scaled_dot_product_attention
AVX512 = Machine(
    "x86_64-unknown-linux-gnu",
    "skylake-avx512",
    frozenset({"avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512vl", "avx512dq"}),
    Caches(l2=1 << 20),
)
OTHER_MACHINES = [Machine("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"})), AVX512]
WITH_DOTS = replace(AVX512, features=AVX512.features.union(*DOT_FEATURES.values()))
ALDER_LAKE = Machine(AVX512.triple, "alderlake", frozenset({"avx2", "fma", "avxvnni"}))
on_every_machine = pytest.mark.parametrize(
    "machine", [get_host_machine(), *OTHER_MACHINES], ids=["get_host_machine", "NEON", "AVX-512"]
)


def make_integers(*shape, dtype=torch.float32):
    """Returns small integers, whose products and sums are exact in any order."""
    return torch.randint(-3, 4, shape).to(dtype)


def unpack_nibbles(x, packed, scale):
    nibbles = torch.cat((packed & 15, packed >> 4), -1)
    return F.linear(x, ((nibbles.float() - 8) * scale).flatten(1))


def apply_narrow_network(x, *weights):
    for weight in weights:
        x = F.linear(x, weight).relu()
    return x


def compute_attention(q, k, v, bias):
    return (q @ k.mT / 4 + bias).softmax(-1) @ v


def make_convolution(**settings):
    return lambda x, *parameters: getattr(F, f"conv{x.dim() - 2}d")(
        x, *parameters, **settings
    ).relu()


def to_channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


# By name: the function, its arguments, and the number of regions that hold its products.
CASES = {
    "rows along the lanes": (
        F.linear,
        lambda: (make_integers(50, 401), make_integers(301, 401), make_integers(301)),
        1,
    ),
    "paired lanes": (F.linear, lambda: (make_integers(12, 802), make_integers(101, 802)), 1),
    "columns along the lanes": (
        F.linear,
        lambda: (make_integers(701, 37), make_integers(41, 37)),
        1,
    ),
    "both transposed": (
        lambda a, b: a.T @ b,
        lambda: (make_integers(300, 131), make_integers(300, 259)),
        1,
    ),
    "streamed": (
        torch.addmm,
        lambda: (make_integers(301), make_integers(17, 333), make_integers(333, 301)),
        1,
    ),
    "sliced": (
        lambda a, b: a[::2, 3:] @ b[:, ::3],
        lambda: (make_integers(99, 70), make_integers(67, 200)),
        1,
    ),
    "batch": (torch.bmm, lambda: (make_integers(7, 19, 33), make_integers(7, 33, 25)), 1),
    "expanded": (
        lambda a, b: a.expand(40, -1) @ b,
        lambda: (make_integers(1, 50), make_integers(50, 30)),
        1,
    ),
    "gathered": (
        lambda a, i, b: a[i] @ b,
        lambda: (make_integers(9, 40), make_integers(50).long(), make_integers(40, 30)),
        1,
    ),
    "picked matrices": (
        lambda a, i, b: a @ b[i].mT,
        lambda: (make_integers(6, 30, 70), make_integers(6).long(), make_integers(4, 150, 70)),
        1,
    ),
    "picked matrices, few rows": (
        lambda a, i, b: a[i] @ b[i, i.flip(0)].mT,
        lambda: (make_integers(4, 2, 300), make_integers(6).long(), make_integers(4, 4, 50, 300)),
        1,
    ),
    "picked matrices, streamed": (
        lambda a, i, b: a @ b[i],
        lambda: (make_integers(3, 17, 333), make_integers(3).long(), make_integers(4, 333, 301)),
        1,
    ),
    "one row": (
        F.linear,
        lambda: (make_integers(1, 301), make_integers(203, 301), make_integers(203)),
        1,
    ),
    "five long rows": (F.linear, lambda: (make_integers(5, 3001), make_integers(53, 3001)), 1),
    "seven rows": (F.linear, lambda: (make_integers(7, 1301), make_integers(53, 1301)), 1),
    "matrix times vector": (torch.mv, lambda: (make_integers(203, 301), make_integers(301)), 1),
    "row times columns": (torch.mm, lambda: (make_integers(1, 301), make_integers(301, 203)), 0),
    "tiny matrices": (
        lambda a, b: a @ b @ a.mT,
        lambda: (make_integers(999, 3, 3), make_integers(999, 3, 3)),
        0,
    ),
    "int8": (
        torch._int_mm,
        lambda: (
            make_integers(33, 77, dtype=torch.int8) * 42,
            make_integers(77, 50, dtype=torch.int8) * 42,
        ),
        1,
    ),
    "int8 that wraps": (
        torch.mm,
        lambda: (
            make_integers(33, 77, dtype=torch.int8) * 42,
            make_integers(77, 50, dtype=torch.int8) * 41,
        ),
        1,
    ),
    "int8 weights": (
        torch._weight_int8pack_mm,
        lambda: (make_integers(2, 96), make_integers(40, 96, dtype=torch.int8), make_integers(40)),
        1,
    ),
    "int4 weights": (
        unpack_nibbles,
        lambda: (
            make_integers(3, 128),
            torch.randint(256, (50, 4, 16)).byte(),
            make_integers(50, 4, 1),
        ),
        1,
    ),
    "gate": (
        lambda x, a, b: F.linear(x, a).relu() * F.linear(x, b),
        lambda: (make_integers(30, 300), make_integers(290, 300), make_integers(290, 300)),
        1,
    ),
    "narrow network": (
        apply_narrow_network,
        lambda: (
            make_integers(999, 3),
            make_integers(20, 3),
            make_integers(20, 20),
            make_integers(2, 20),
        ),
        1,
    ),
    "nearest": (
        lambda x, c: (x @ c.T).max(1),
        lambda: (make_integers(500, 9), make_integers(70, 9)),
        1,
    ),
    "by hand": (compute_attention, lambda: (*torch.randn(3, 2, 3, 50, 16), torch.randn(50, 50)), 1),
    "causal, grouped": (
        lambda q, k, v: attend(q, k, v, is_causal=True, enable_gqa=True),
        lambda: (torch.randn(1, 6, 131, 24), *torch.randn(2, 1, 2, 150, 24)),
        1,
    ),
    "masked": (attend, lambda: (*torch.randn(3, 5, 3, 13, 8), torch.rand(5, 1, 13, 13) < 0.2), 1),
    "one query": (attend, lambda: (torch.randn(2, 3, 1, 64), *torch.randn(2, 2, 3, 70, 64)), 1),
    "conv1d": (
        make_convolution(stride=2, padding=1),
        lambda: (make_integers(2, 9, 301), make_integers(20, 9, 3), make_integers(20)),
        1,
    ),
    "conv2d": (
        make_convolution(padding=1),
        lambda: (make_integers(3, 10, 23, 19), make_integers(30, 10, 3, 3)),
        1,
    ),
    "conv2d, small": (
        make_convolution(padding=1),
        lambda: (make_integers(5, 40, 7, 7), make_integers(70, 40, 3, 3)),
        1,
    ),
    "conv2d, last": (
        make_convolution(padding=2, dilation=2, groups=2),
        lambda: (
            to_channels_last(make_integers(2, 20, 15, 17)),
            to_channels_last(make_integers(24, 10, 3, 3)),
        ),
        1,
    ),
    "depthwise, last, large": (
        make_convolution(padding=2, groups=20),
        lambda: (to_channels_last(make_integers(2, 20, 15, 17)), make_integers(20, 1, 5, 5)),
        0,
    ),
    "depthwise, gated": (
        lambda x, weight: F.silu(F.conv2d(x, weight, groups=6)).tanh(),
        lambda: (torch.randn(4, 6, 44, 52), torch.randn(6, 1, 5, 5) / 5),
        0,
    ),
    "Winograd": (
        make_convolution(padding=1),
        lambda: (make_integers(2, 33, 19, 75), make_integers(41, 33, 3, 3)),
        1,
    ),
    "Winograd, last": (
        make_convolution(groups=2),
        lambda: (
            to_channels_last(make_integers(7, 64, 8, 5)),
            to_channels_last(make_integers(80, 32, 3, 3)),
            make_integers(80),
        ),
        1,
    ),
    "Winograd in 3-d": (
        make_convolution(padding=(0, 2, 1)),
        lambda: (make_integers(1, 32, 3, 5, 6), make_integers(32, 32, 2, 3, 3)),
        1,
    ),
    "Winograd beside a shortcut": (
        lambda x, y, w, v: F.conv2d(x, w, padding=1) + F.conv2d(y, v, stride=2),
        lambda: (
            make_integers(1, 32, 9, 9),
            make_integers(1, 20, 18, 18),
            make_integers(70, 32, 3, 3),
            make_integers(70, 20, 1, 1),
        ),
        1,
    ),
    "padding a product": (
        lambda x, w, v: F.conv2d(F.conv2d(x, w).relu(), v, stride=2, padding=(1, 2)),
        lambda: (
            make_integers(2, 9, 21, 30),
            make_integers(12, 9, 1, 1),
            make_integers(7, 12, 3, 3),
        ),
        2,
    ),
    "transposed": (
        lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1, groups=2).relu(),
        lambda: (make_integers(2, 10, 13, 15), make_integers(10, 7, 4, 4), make_integers(14)),
        1,
    ),
    "transposed, with gaps": (
        lambda x, w: F.conv_transpose1d(x, w, stride=5, output_padding=3),
        lambda: (make_integers(2, 12, 31), make_integers(12, 9, 2)),
        1,
    ),
    "conv3d": (
        make_convolution(stride=(1, 2, 3)),
        lambda: (make_integers(1, 3, 6, 11, 30), make_integers(7, 3, 2, 3, 4)),
        1,
    ),
    "depthwise": (
        make_convolution(padding=2, groups=6),
        lambda: (make_integers(2, 6, 19, 21), make_integers(12, 1, 5, 5)),
        0,
    ),
}


@pytest.fixture(autouse=True)
def without_matrix_instructions(monkeypatch):
    """With matrix instructions, some of these cases would fall back to ATen."""
    features = get_host_machine().features - {"amx-tile", "avx512bf16", "bf16"}
    monkeypatch.setattr(
        products, "get_host_machine", lambda: replace(get_host_machine(), features=features)
    )


def list_product_regions(recorded):
    return [
        region for kernel in list_kernels(recorded) for region in kernel.regions if region.products
    ]


def list_fallback_targets(recorded):
    calls = [node for node in recorded[0].plan.graph.nodes if isinstance(node.op, Call)]
    return [node.origin.op for node in calls if node.op.is_library_call]


@pytest.mark.parametrize("name", CASES)
def test_same_bits_on_any_number_of_threads_and_no_read_past_a_buffer(name):
    function, make, count = CASES[name]
    args, threads = make(), torch.get_num_threads()
    with record_compilations() as recorded:
        compiled = check(function, *args)
    assert not list_fallback_targets(recorded) and len(list_product_regions(recorded)) == count
    expected = compiled(*args)
    try:
        for count in (1, 3, 7):
            torch.set_num_threads(count)
            torch.testing.assert_close(compiled(*args), expected, rtol=0, atol=0)
    finally:
        torch.set_num_threads(threads)
    for at_the_end in (False, True) if sys.platform != "win32" else ():
        guarded = [copy_next_to_guard_page(tensor, at_the_end) for tensor in args]
        torch.testing.assert_close(compiled(*guarded), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gate", "int8", "five long rows", "masked", "Winograd"])
def test_it_compiles_for_other_processors(name):
    function, make, _ = CASES[name]
    with record_compilations() as recorded:
        check(function, *make())
    for machine in OTHER_MACHINES:
        listings = [
            HostTarget(machine).generate_listing(kernel).concatenate_routines()
            for kernel in list_kernels(recorded)
        ]
        expected_register = "zmm" if machine.vector_bits == 512 else ".4s"
        assert any(expected_register in listing.assembly for listing in listings), (
            platform.machine()
        )


@pytest.mark.parametrize("machine", OTHER_MACHINES, ids=["NEON", "AVX-512"])
@pytest.mark.parametrize(
    "name",
    [
        "rows along the lanes",
        "both transposed",
        "streamed",
        "int8",
        "five long rows",
        "causal, grouped",
        "conv2d",
        "Winograd",
    ],
)
def test_the_schedules_of_other_processors(name, machine, monkeypatch):
    """LLVM splits or widens the vectors for the host processor."""
    monkeypatch.setattr(generate, "get_tuning", lambda _: get_tuning(machine))
    function, make, _ = CASES[name]
    check(function, *make())


def emulate_dot_instruction(addend, left, right):
    """Emulates VDPBF16PS and VPDPBUSD as in Intel's manual, except for flushing subnormals."""
    left, right = (operand.convert("bitcast", "i32") for operand in (left, right))
    if addend.is_float:
        for shift in (0, 16):
            pair = [
                (operand << shift & 0xFFFF0000).convert("bitcast", "float")
                for operand in (left, right)
            ]
            addend = pair[0].call_intrinsic("fma", pair[1], addend)
        return addend
    for shift in range(0, 32, 8):
        addend += (left << shift).emit_binary("lshr", 24) * (right << shift).emit_binary("ashr", 24)
    return addend


@pytest.fixture
def dots(monkeypatch):
    """The processor's own dot instructions if it has both, and otherwise a model of them."""
    multiplying._generate_source.cache_clear()
    if get_host_machine().dot_dtypes != WITH_DOTS.dot_dtypes:
        monkeypatch.setattr(generate, "get_tuning", lambda _: get_tuning(WITH_DOTS))
        monkeypatch.setattr(microkernel, "emit_dot_instruction", emulate_dot_instruction)
    yield
    multiplying._generate_source.cache_clear()


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16])
@pytest.mark.parametrize("transposed", ["", "left", "right", "left right"])
@pytest.mark.parametrize("shape", [(70, 1604, 101), (301, 38, 17)])
def test_dot_instructions_in_every_layout(dtype, transposed, shape, dots):
    (m, k, n), bound = shape, 128 if dtype is torch.int8 else 2
    left, right = (torch.randint(-bound, bound, size).to(dtype) for size in ((m, k), (k, n)))
    left = left.T.contiguous().T if "left" in transposed else left
    right = right.T.contiguous().T if "right" in transposed else right
    function = torch._int_mm if dtype is torch.int8 else torch.mm
    compiled = check(function, left, right, identical=True)
    for at_the_end in (False, True) if sys.platform != "win32" else ():
        guarded = [copy_next_to_guard_page(tensor, at_the_end) for tensor in (left, right)]
        assert compiled(*guarded).equal(function(left, right))


@pytest.mark.parametrize(
    "name", ["gate", "narrow network", "by hand", "causal, grouped", "conv2d", "Winograd", "batch"]
)
def test_bfloat16_dot_instructions_among_other_ops(name, dots):
    function, make, _ = CASES[name]
    check(function, *(tensor.bfloat16() for tensor in make()))


@pytest.mark.parametrize(
    ("machine", "dtype", "function", "instruction"),
    [
        (WITH_DOTS, torch.int8, torch._int_mm, "vpdpbusd"),
        (ALDER_LAKE, torch.int8, torch._int_mm, "vpdpbusd"),
        (WITH_DOTS, torch.bfloat16, torch.mm, "vdpbf16ps"),
        # Eager keeps subnormals here, which the instruction would flush.
        (WITH_DOTS, torch.bfloat16, lambda a, b: a.float() @ b.float(), "vfmadd"),
    ],
)
def test_which_products_take_dot_instructions(machine, dtype, function, instruction):
    with record_compilations() as recorded:
        check(function, *make_integers(2, 64, 64, dtype=dtype))
    (kernel,) = list_kernels(recorded)
    assembly = HostTarget(machine).generate_listing(kernel).concatenate_routines().assembly
    assert set(re.findall("vpdpbusd|vdpbf16ps|vfmadd", assembly)) == {instruction}


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "name", ["rows along the lanes", "streamed", "one row", "causal, grouped", "Winograd"]
)
def test_other_dtypes(name, dtype):
    function, make, _ = CASES[name]
    check(function, *(tensor.to(dtype) for tensor in make()))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, lambda m, k, n: [(m, k), (n, k)]),
        (lambda a, b: (a @ b).amax(1), lambda m, k, n: [(m, k), (k, n)]),
        (
            lambda *qkv: attend(*qkv, is_causal=True),
            lambda m, k, n: [(2, 3, m, k), *[(2, 3, n, k)] * 2],
        ),
        (lambda x, w: F.conv2d(x, w, padding=1), lambda m, k, n: [(2, 5, m, k), (n, 5, 3, 3)]),
        (make_convolution(padding=1), lambda m, k, n: [(2, 32 + n, m, k), (40 + n, 32 + n, 3, 3)]),
    ],
)
def test_one_compile_serves_all_sizes(function, shapes):
    compiled = check(
        function, *(make_integers(*shape) for shape in shapes(37, 20, 11)), dynamic=True
    )
    with record_compilations() as recorded:
        for sizes in ((2, 7, 9), (130, 17, 4), (9, 401, 260), (300, 8, 97)):
            assert_agrees(compiled, function, [make_integers(*shape) for shape in shapes(*sizes)])
    assert not recorded


def test_the_two_unequal_blocks_of_a_reduction_are_not_unrolled():
    def convolve_and_reduce(x, weight):
        y = F.conv_transpose2d(x, weight, stride=(4, 6), padding=2, output_padding=(3, 4))
        return (y - y.sum((0, 1, 2), True)).argmin(2)

    check(convolve_and_reduce, make_integers(2, 8, 34, 17), make_integers(8, 5, 3, 5))


def test_a_border_is_filled_by_the_kernel_that_writes_the_inside():
    def apply_layers(x, *weights):
        for weight in weights:
            x = F.conv2d(x, weight, padding=1).clamp(-1, 1)
        return x

    with record_compilations() as recorded:
        check(apply_layers, make_integers(1, 8, 30, 30), *make_integers(4, 8, 8, 3, 3))
    counts = [len(kernel.regions) for kernel in list_kernels(recorded)]
    assert counts == [counts[0]] * 4 + [1] and counts[0] > 1


def test_a_streamed_product_serves_sizes_far_from_the_example():
    with record_compilations() as recorded:
        compiled = check(torch.mm, make_integers(20, 200), make_integers(200, 300), dynamic=True)
        for m, k, n in ((2, 2, 2), (250, 129, 65), (7, 1000, 17)):
            assert_agrees(compiled, torch.mm, [make_integers(m, k), make_integers(k, n)])
    (region,) = list_product_regions(recorded)
    assert Blocking(region, get_tuning(get_host_machine())).is_streamed


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [12, 16])
def test_a_dozen_rows_are_packed_and_their_weight_is_not(rows, dtype):
    with record_compilations() as recorded:
        check(
            F.linear, make_integers(rows, 384, dtype=dtype), make_integers(1536, 384, dtype=dtype)
        )
    (region,) = list_product_regions(recorded)
    for machine in (WITH_DOTS, ALDER_LAKE):
        assert Blocking(region, get_tuning(machine)).form == Form(Method.TILES, 0)


@pytest.mark.parametrize(
    ("weight", "groups", "calls"),
    [((16, 1, 3, 3), 16, 0), ((24, 16, 1, 1), 1, 0), ((24, 16, 3, 3), 1, 1)],
)
def test_which_bfloat16_convolutions_stay_with_the_library(weight, groups, calls, monkeypatch):
    monkeypatch.setattr(products, "get_host_machine", lambda: WITH_DOTS)
    args = (make_integers(*shape, dtype=torch.bfloat16) for shape in ((2, 16, 9, 11), weight))
    with record_compilations() as recorded:
        check(make_convolution(groups=groups), *args)
    assert list_fallback_targets(recorded) == ["aten.convolution.default"] * calls


@pytest.mark.parametrize("shape", [(1, 58, 200), (200, 1, 58)])
def test_int8_products_ignore_the_stride_of_a_single_row(shape):
    """With VNNI, eager's `_int_mm` does not, so the reference is an int32 matmul."""
    m, k, n = shape
    left, right = (make_integers(*size, dtype=torch.int8).T for size in ((k, m), (n, k)))
    compiled = torch.compile(lambda a, b: torch._int_mm(a, b), backend="spotweld")
    assert compiled(left, right).equal(left.int() @ right.int())


@pytest.mark.parametrize("name", ["rows along the lanes", "narrow network", "masked", "conv2d"])
def test_gradients(name):
    function, make, _ = CASES[name]
    check(function, *(tensor.requires_grad_(tensor.is_floating_point()) for tensor in make()))


@pytest.mark.parametrize("shape", [(0, 20, 30), (20, 0, 30), (20, 30, 0), (20, 1, 30)])
def test_empty_and_outer_products(shape):
    m, k, n = shape
    check(torch.addmm, make_integers(n), make_integers(m, k), make_integers(k, n))


@pytest.mark.parametrize("rows", [1, 3, 40])
def test_a_value_that_is_not_finite_reaches_only_its_own_row_and_column(rows):
    x, weight = make_integers(rows, 45), make_integers(29, 45)
    x[0, 44], weight[28, 44], weight[3, 0] = torch.inf, torch.nan, -torch.inf
    check(F.linear, x, weight)
    check(lambda c, a, b: torch.addmm(c, a, b.T, beta=0), torch.full((29,), torch.nan), x, weight)


@pytest.mark.parametrize("value", [torch.inf, torch.nan, 3e38])
def test_winograd_redoes_what_is_not_finite(value):
    x, weight = make_integers(1, 32, 10, 9), torch.rand(32, 32, 3, 3) / 2 + 0.01
    x[0, 3, 4, 4] = x[0, 3, 5, 4] = x[0, 9, 9, 8] = value
    with record_compilations() as recorded:
        check(lambda x, weight: F.conv2d(x, weight, padding=1), x, weight)
    (region,) = list_product_regions(recorded)
    assert "Winograd" in plan_blocks(region, get_tuning(get_host_machine())).description


@pytest.mark.parametrize("rows", [1, 13])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int4_weights_as_pytorch_packs_them(rows, dtype):
    weight = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (128, 96)).int(), 1)
    args = make_integers(rows, 96, dtype=dtype), weight, make_integers(3, 128, 2, dtype=dtype)
    multiply = torch._weight_int4pack_mm_for_cpu
    library = "" if products._get_int4_block_size() else "_weight_int4pack_mm_for_cpu"
    check(lambda x, w, scales: multiply(x, w, 32, scales), *args, identical=True, library=library)


def test_a_16_bit_product_is_rounded_before_its_epilogue():
    def multiply_and_wrap(x, weight):
        return F.linear(x, weight).float() % 8

    check(
        multiply_and_wrap,
        *(make_integers(40, 64).abs().bfloat16() * 3 for _ in range(2)),
        identical=True,
    )


def test_a_weight_is_read_afresh_on_every_call():
    x, weight = make_integers(40, 64), make_integers(50, 64)
    compiled = check(F.linear, x, weight)
    compiled(x, weight)
    weight.numpy()[:] += 1
    assert compiled(x, weight).equal(F.linear(x, weight))


def test_a_product_may_overwrite_its_own_operand():
    check(lambda x, weight: x.copy_(x @ weight + x), make_integers(600, 40), make_integers(40, 40))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("tokens", [0, -1, slice(5, None, 9)])
def test_rows_that_nobody_reads_are_not_computed(tokens, batch, dynamic):
    def apply_block(x, up, down):
        x = x + attend(*[x.unflatten(2, (2, 16)).transpose(1, 2)] * 3).transpose(1, 2).flatten(2)
        return F.layer_norm(x + F.linear(F.linear(x, up).relu(), down), (32,))[:, tokens] * 2

    with record_compilations() as recorded:
        args = torch.randn(batch, 40, 32), torch.randn(300, 32) / 6, torch.randn(32, 300) / 17
        check(apply_block, *args, dynamic=dynamic)
    products = [node for node in recorded[0].plan.graph.nodes if isinstance(node.op, Product)]
    is_regular = batch == 1 or isinstance(tokens, int)
    assert (
        not is_regular or max(estimate_volume(node.shape) for node in products) <= batch * 4 * 300
    )


@pytest.mark.parametrize("heads", [2, 4])
def test_flex_attention(heads):
    slopes, document = torch.rand(heads), torch.arange(150) // 60
    mask = create_block_mask(
        lambda b, h, q, k: (q > k) & (document[q] == document[k]), None, None, 150, 150, "cpu"
    )

    def attend_with_decay(q, k, v):
        def apply_decay(score, batch, head, query, key):
            return score.tanh() * 3 - (query - key) * slopes[head]

        request = AuxRequest(lse=True)
        return flex_attention(q, k, v, apply_decay, mask, enable_gqa=True, return_aux=request)

    with record_compilations() as recorded, torch.no_grad():
        check(attend_with_decay, torch.randn(2, heads, 150, 16), *torch.randn(2, 2, 2, 150, 16))
    (region,) = list_product_regions(recorded)
    assert not list_fallback_targets(recorded) and len(region.products) == 2


WINDOWS = {
    "sliding": lambda b, h, q, k: (q >= k) & (q - k < 70),
    "both_sides": lambda b, h, q, k: (q - k).abs() <= 33,
    "ahead": lambda b, h, q, k: k > q + 250,
}


@pytest.mark.parametrize("name", WINDOWS)
def test_flex_attention_skips_what_is_outside_a_window(name):
    """A value that no query of a block may see would, if it were read, make its results NaN."""
    mask = create_block_mask(WINDOWS[name], None, None, 901, 901, "cpu")
    q, k, v = torch.randn(3, 1, 2, 901, 16)
    with torch.no_grad():
        compiled = check(lambda q, k, v: flex_attention(q, k, v, None, mask), q, k, v)
        v[:, :, 0] = torch.nan
        assert compiled(q, k, v)[:, :, 600:].isfinite().all()


@pytest.mark.parametrize("depth", [1024, 4000, 4099])
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_gradient_of_a_small_weight_is_summed_in_pieces(depth, dynamic):
    args = make_integers(depth, 20), make_integers(depth, 33)
    with record_compilations() as recorded:
        check(lambda grad, x: grad.T @ x, *args, identical=True, dynamic=dynamic)
    (region,) = list_product_regions(recorded)
    assert len(region.outer) == 3


def test_the_report_gives_a_products_share_of_the_peak():
    report = spotweld.explain(
        lambda x, w: (x @ w, x.sum(0)), make_integers(64, 300), make_integers(300, 50)
    )
    assert sum(kernel.flops for kernel in report.kernels) == 2 * 64 * 300 * 50
    assert "of peak" in str(report.measure(1))
    assert [bool(kernel.share_of_peak) for kernel in report.kernels] == [
        bool(kernel.flops) for kernel in report.kernels
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_program_serves_every_small_number_of_rows(dtype):
    weight, bias = make_integers(29, 1203, dtype=dtype), make_integers(29, dtype=dtype)
    example = make_integers(40, 1203, dtype=dtype)
    torch._dynamo.mark_dynamic(example, 0)
    compiled = torch.compile(lambda x: F.linear(x, weight, bias).relu(), backend="spotweld")
    with record_compilations() as recorded:
        for x in (example, *(example[:rows].clone() for rows in range(2, 14))):
            expected = F.linear(x.double(), weight.double(), bias.double()).relu().to(dtype)
            assert compiled(x).equal(expected)
    assert len(recorded) == 1


def shared_heads(x, weight, scores):
    values = F.linear(x, weight).view(48, 3, 1, 64).expand(-1, -1, 2, -1).reshape(48, 6, 64)
    return scores @ values.transpose(0, 1)


def relative_scores(queries, positions):
    queries, keys = (
        tensor.unflatten(-1, (6, 64)).transpose(-3, -2) for tensor in (queries, positions)
    )
    scores = queries.flatten(0, 1) @ keys.repeat(2, 1, 1).mT
    return scores.gather(2, torch.arange(40).expand(12, 40, 40) * 3).softmax(-1)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (shared_heads, [(48, 300), (192, 300), (6, 48, 48)]),
        (relative_scores, [(2, 40, 384), (128, 384)]),
    ],
)
def test_a_result_with_heads_is_written_contiguously(function, shapes):
    with record_compilations() as recorded:
        check(function, *(make_integers(*shape) for shape in shapes))
    for region in list_product_regions(recorded):
        for target in (write.target for write in region.writes):
            fastest = min(target.axes, key=lambda axis: estimate_stride(target.access.offset, axis))
            assert fastest.extent >= 40


def test_library_ops_hands_products_back():
    def attend_and_project(q, weight):
        return attend(q, q, q) @ weight

    options = {"library_ops": ["mm", "_scaled_dot_product_flash_attention_for_cpu"]}
    args = torch.randn(2, 2, 20, 16), torch.randn(16, 30)
    with record_compilations() as recorded:
        assert_agrees(
            torch.compile(attend_and_project, backend="spotweld", options=options),
            attend_and_project,
            args,
        )
    assert len(list_fallback_targets(recorded)) == 2


@pytest.mark.parametrize("function", [attend, lambda q, k, v: compute_attention(q, k, v, 0)])
@on_every_machine
def test_attention_takes_memory_in_proportion_to_the_length(function, machine):
    with record_compilations() as recorded:
        compiled = torch.compile(function, backend="spotweld")
        compiled(*copy_inputs(tuple(torch.randn(3, 1, 1, 4096, 16))))
    (region,) = list_product_regions(recorded)
    scratch = plan_blocks(region, get_tuning(machine)).compute_scratch_bytes()
    temporaries = [
        buffer.count
        for kernel in list_kernels(recorded)
        for region in kernel.regions
        for buffer in region.collect_buffers()
    ]
    assert sum(scratch.values()) < 4096 * 1024 and max(temporaries) <= 4096 * 16


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda *qkv: attend(*qkv, enable_gqa=True), [(1, 6, 7, 16), (1, 2, 7, 16), (1, 2, 7, 16)]),
        (F.conv2d, [(2, 8, 7, 7), (9, 8, 3, 3)]),
    ],
)
@on_every_machine
def test_blocks_stay_small_when_sizes_that_started_small_grow(function, shapes, machine):
    args = list(map(torch.zeros, shapes))
    for tensor in args:
        for dimension in (n for n, size in enumerate(tensor.shape) if size == 7):
            torch._dynamo.mark_dynamic(tensor, dimension)
    with record_compilations() as recorded:
        torch.compile(function, backend="spotweld")(*args)
    (region,) = list_product_regions(recorded)
    size = sum(plan_blocks(region, get_tuning(machine)).compute_scratch_bytes().values())
    assert substitute(size, dict.fromkeys(get_variables(size), 4000)) < 32 << 20


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(50, 768), (3072, 768)]),
        (F.linear, [(1024, 1536), (384, 1536)]),
        (F.linear, [(1, 2048), (4096, 2048)]),
        (attend, [(1, 4, 600, 64)] * 3),
        (make_convolution(padding=1), [(1, 64, 56, 56), (64, 64, 3, 3)]),
    ],
)
@on_every_machine
def test_there_are_blocks_for_64_threads(function, shapes, machine):
    with record_compilations() as recorded:
        torch.compile(function, backend="spotweld")(*map(torch.zeros, shapes))
    (region,) = list_product_regions(recorded)
    plan, count = plan_blocks(region, get_tuning(machine)), 1
    for block in plan.outer + plan.inner:
        count *= -(-hint(block.axis.extent) // block.size)
    assert count >= 64
