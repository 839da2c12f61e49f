"""The CPU code: every schedule, each vector width, any thread count, and the ends of buffers."""

import ctypes
import mmap
import os
import platform
import random
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_agrees, assert_meets_criterion, check, copy_inputs, list_tensors
from guard_pages import copy_next_to_guard_page
from observation import list_kernels, record_compilations

from benchmarks.cases import applications  # noqa: F401
from benchmarks.cases.families import FAMILIES, Shapes
from spotweld import pipeline
from spotweld.codegen.cpu.generate import HostTarget
from spotweld.codegen.cpu.schedule import schedule_region
from spotweld.codegen.cpu.tuning import get_tuning
from spotweld.codegen.machine import Machine, get_host_machine, get_portable_machines
from spotweld.graph import dtypes
from spotweld.runtime.loader import Library

CASES = [name for name in FAMILIES if name != "dropout"]
ARM = Machine("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"}))


def make_inputs(name, elements):
    torch.manual_seed(0)
    return FAMILIES[name][1](Shapes(random.Random(name), elements))


def assert_equal(actual, expected):
    torch.testing.assert_close(
        list_tensors(actual), list_tensors(expected), rtol=0, atol=0, equal_nan=True
    )


def assert_stays_within_inputs(compiled, args, expected):
    for at_the_end in (False, True) if sys.platform != "win32" else ():
        assert_equal(
            compiled(*(copy_next_to_guard_page(tensor, at_the_end) for tensor in args)), expected
        )


@pytest.mark.parametrize("name", CASES)
def test_same_bits_on_any_number_of_threads_and_no_read_past_a_buffer(name):
    args, threads = make_inputs(name, 150_000), torch.get_num_threads()
    with record_compilations() as recorded:
        compiled = check(FAMILIES[name][0], *args)
    expected = compiled(*copy_inputs(args))
    try:
        for count in (1, 3, 7):
            torch.set_num_threads(count)
            assert_equal(compiled(*copy_inputs(args)), expected)
    finally:
        torch.set_num_threads(threads)
    assert_stays_within_inputs(compiled, args, expected)
    assert all(
        HostTarget(ARM).generate([kernel]).code.object_code for kernel in list_kernels(recorded)
    )


def compile_for(monkeypatch, cpu, *without):
    """Makes kernels use an older x86 processor, which lacks features with these prefixes."""
    if "avx2" not in get_host_machine().features:
        pytest.skip(f"this {platform.machine()} processor cannot run x86 code with AVX2")
    features = frozenset(
        feature for feature in get_host_machine().features if not feature.startswith(without)
    )
    monkeypatch.setattr(
        pipeline, "get_host_machine", lambda: Machine(get_host_machine().triple, cpu, features)
    )


@pytest.fixture
def avx2(monkeypatch):
    compile_for(monkeypatch, "haswell", "avx5", "avx10", "amx")


@pytest.mark.parametrize("name", CASES)
def test_avx2(name, avx2):
    args = make_inputs(name, 30_000)
    with record_compilations() as recorded:
        compiled = check(FAMILIES[name][0], *args)
    assert_stays_within_inputs(compiled, args, compiled(*copy_inputs(args)))
    assert (
        "zmm" not in pipeline.get_target("cpu").generate_listing(list_kernels(recorded)[0]).assembly
    )


# Each reads with masks that are partly or wholly known while it is compiled.
GUARDED_READS = {
    "max pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "average pool": lambda x: F.avg_pool2d(x, 3, 2, 1),
    "strides": lambda x: torch.cat([F.pad(x[..., 1::step], (1, 2)) for step in (2, 3, 4)], -1),
    "flip and roll": lambda x: F.pad(x.flip(-1), (3, 1, 1, 1)) + F.pad(x.roll(2, -1), (2, 2, 2, 0)),
}
# Every remainder of a row by a vector, with and without a main loop before the masked one.
WIDTHS = range(3, 140) if os.environ.get("SPOTWELD_ALL_WIDTHS") else [3, 5, 9, *range(32, 48)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", GUARDED_READS)
def test_avx2_reads_nothing_outside_rows_of_any_width(name, dtype, avx2):
    def read_images(*images):
        return [GUARDED_READS[name](image) for image in images]

    widths = WIDTHS if dtype is torch.float32 else WIDTHS[::5]
    args = [torch.randn(1, 3, 5, width, dtype=dtype) for width in widths]
    compiled = check(read_images, *args)
    assert_stays_within_inputs(compiled, args, compiled(*args))


def test_avx2_code_has_no_masked_load_that_llvm_could_widen():
    with record_compilations() as recorded:
        check(GUARDED_READS["max pool"], torch.randn(1, 3, 5, 39))
    haswell = Machine("x86_64-unknown-linux-gnu", "haswell", frozenset({"64bit", "avx2", "fma"}))
    source = HostTarget(haswell).generate_listing(list_kernels(recorded)[0]).llvm
    assert "avx.maskload" in source
    assert "llvm.masked.load" not in source


def test_float16_converts_exactly_without_f16c(monkeypatch):
    def convert_floats(halves, singles):
        return halves.float(), halves * halves, singles.half()

    compile_for(monkeypatch, "nehalem", "avx", "amx", "f16c", "fma", "vaes", "vpclmul", "sha", "sm")
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    # Each float16, the tie above it, and the float32s on both sides of those.
    steps = torch.tensor([-1, 0, 1, 0xFFF, 0x1000, 0x1001], dtype=torch.int32)
    near = (halves.float().view(torch.int32)[:, None] + steps).view(torch.float32).flatten()
    subnormal_ties = (torch.arange(-1024, 1024) + 0.5) * 2.0**-24
    singles = torch.cat([near, subnormal_ties, torch.tensor([1e-40, -1e-10, 1e30])])
    with record_compilations() as recorded:
        check(convert_floats, halves, singles, identical=True)
    assert (
        "cvtph"
        not in pipeline.get_target("cpu").generate_listing(list_kernels(recorded)[0]).assembly
    )


def test_float64_rounds_to_float16_once_on_arm_and_as_eager_does_here(monkeypatch):
    # By way of float32 this becomes a tie, which rounds down.
    above_a_tie = 1 + 2**-11 + 2**-30

    def round_to_half(x):
        return x.half(), torch.full_like(x, above_a_tie).half()

    with record_compilations() as recorded:
        check(round_to_half, torch.full((20,), above_a_tie, dtype=torch.float64), identical=True)
    source = HostTarget(ARM).generate_listing(list_kernels(recorded)[0]).llvm
    assert re.search(r"fptrunc <\d+ x double> %\w+ to <\d+ x half>", source)
    monkeypatch.setattr(dtypes, "_ROUNDS_TO_HALF_ONCE", True)
    assert dtypes.float16.round(above_a_tie) == 1 + 2**-10


@pytest.mark.parametrize(("library", "kernels_a_layer"), [("mm", 1), ("", 2)])
def test_identical_layers_are_compiled_once(library, kernels_a_layer):
    def apply_layers(x, weights):
        for weight in weights:
            x = (x @ weight).tanh().softmax(1)
        return x

    with record_compilations() as recorded:
        args = torch.randn(4, 32), list(torch.randn(6, 32, 32))
        check(apply_layers, *args, options={"library_ops": library.split()}, library=library)
    assert len(list_kernels(recorded)) == 6 * kernels_a_layer
    assert len(recorded[0].compiled_module.code["cpu"].functions) == kernels_a_layer


@pytest.mark.parametrize("function", [lambda x: x.sum(1), lambda x: (x * x[0, 0]).sin()])
def test_vectors_that_cross_blocks_have_a_power_of_two_lanes(function):
    with record_compilations() as recorded:
        check(function, torch.randn(50, 30, 72))
    for region in (region for kernel in list_kernels(recorded) for region in kernel.regions):
        schedule = schedule_region(region, get_tuning(get_host_machine()))
        lanes, _ = schedule.choose_lane_counts(schedule.region.outer[-1], schedule.region.sweeps)
        assert lanes.bit_count() <= 1


def test_any_nan_survives_rounding_to_bfloat16():
    payloads = torch.tensor([0x7FFFFFFF, -1, 0x7F800001, 0x7FC00000] * 9, dtype=torch.int32)
    scale = torch.full((36,), 2, dtype=torch.bfloat16)
    check(
        lambda x, y: (x.bfloat16(), (x * y).bfloat16(), y * x.bfloat16()),
        payloads.view(torch.float32),
        scale,
    )


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int16, torch.int32, torch.bfloat16, torch.bool]
)
@pytest.mark.parametrize("length", [17, 33, 65])
def test_a_tail_of_one_narrowed_element_writes_only_that_element(dtype, length):
    def narrow_values(x):
        return x.any((0, 2)), x.to(dtype), (x.long() + 1).to(dtype)

    check(narrow_values, torch.randint(1, 99, (9, 40, length)).float(), identical=True)


@pytest.mark.skipif(sys.platform == "win32", reason="reserves address space as POSIX does")
def test_code_loads_where_free_pages_are_gigabytes_apart():
    code = get_host_machine().compile_to_object(
        "define float @f(float %x) {\n%y = fadd float %x, 1.5\nret float %y\n}"
    )
    allocations = []
    for _ in range(20):
        allocations += [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(300)]
        hole = allocations.pop()
        allocations.append(mmap.mmap(-1, 3 << 30, prot=0))
        hole.close()
        allocations.append(Library(code, ["f"]))
        assert (
            ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)(allocations[-1].get_address("f"))(1)
            == 2.5
        )


def compile_with_schedules(function, *args, **settings):
    with record_compilations() as recorded:
        compiled = check(function, *args, **settings)
    target = pipeline.get_target("cpu")
    return compiled, " ".join(
        schedule for k in list_kernels(recorded) for schedule in target.describe_schedules(k)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("shape", [(16, 1500), (17, 1501), (1501, 9), (9, 1501), (131, 259)])
def test_a_transpose_goes_in_tiles_and_stays_within_its_buffers(shape, dtype):
    def transpose_and_add(x, y):
        return x.t() + y, (y + 1).t().contiguous()

    args = [torch.randint(50, size).to(dtype) for size in (shape, shape[::-1])]
    compiled, schedules = compile_with_schedules(transpose_and_add, *args, identical=True)
    assert "transposed tiles" in schedules
    assert_stays_within_inputs(compiled, args, transpose_and_add(*args))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
@pytest.mark.parametrize("length", [5, 12, 16, 21])
def test_short_rows_are_transposed_so_that_each_has_a_lane(length, dtype):
    def reduce_rows(x):
        return x.softmax(1), x.argmax(1), x.cumsum(1)

    _, schedules = compile_with_schedules(reduce_rows, torch.randn(1003, length).to(dtype))
    assert "transposed columns" in schedules


@pytest.mark.parametrize("first", [3, 10, 24])
def test_dynamic_rows_that_start_short_may_have_any_length(first):
    def reduce_rows(x):
        return x.softmax(1), x * x[0], x.argmin(1)

    compiled, schedules = compile_with_schedules(
        reduce_rows, torch.randn(1001, first), dynamic=True
    )
    assert "transposed" in schedules or first == 3
    with record_compilations() as recorded:
        for length in (2, 3, 4, 15, 16, 17, 32, 33, 200):
            assert_agrees(compiled, reduce_rows, [torch.randn(523, length)])
    assert not recorded


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("spread", [3, 31, 32, 33, 90])
@pytest.mark.parametrize("dynamic", [False, True])
def test_columns_that_all_rows_select_may_be_near_or_far(spread, dtype, dynamic):
    def select_and_pad(x, columns):
        return torch.nn.functional.pad(x[:, columns], (1, 2, 2, 1))

    x = torch.randint(99, (301, 90)).to(dtype)
    check(select_and_pad, x, 89 - torch.randint(spread, (53,)), identical=True, dynamic=dynamic)


def test_gathers_from_tables_of_different_sizes_do_not_share_their_index_arithmetic():
    def gather_both(small, large, near, far):
        return small.gather(0, near), large.gather(0, far)

    # Only the pages that are written take memory.
    large, far = torch.empty(2**31 + 64, dtype=torch.uint8), 2**31 + torch.arange(40)
    large[far] = torch.arange(40, dtype=torch.uint8)
    args = torch.arange(50, dtype=torch.uint8), large, torch.arange(40), far
    assert_equal(torch.compile(gather_both, backend="spotweld")(*args), gather_both(*args))


def test_accumulators_fit_in_the_registers():
    with record_compilations() as recorded:
        check(lambda x: x.var(1), torch.randn(200, 2048))
    (region,) = list_kernels(recorded)[0].regions
    avx2 = get_tuning(get_portable_machines()["avx2"])
    schedule, sweep = schedule_region(region, avx2), region.sweeps[0]
    lanes, _ = schedule.choose_lane_counts(sweep.axes[-1], [sweep])
    assert lanes * sum(8 * fold.dtype.bytes for fold in sweep.folds) == 8 * avx2.vector_bits


def test_pairs_that_are_stored_keep_their_lanes_for_a_later_sweep():
    def compute_gradients(run, a, b):
        return torch.autograd.grad(run(a, b).abs().sum(), (a, b))

    def divide_complex(a, b):
        return (torch.complex(a, b) / 9).exp() / (b * (1 - 2j) + 1)

    args = torch.randn(5, 1, requires_grad=True), torch.randn(200, 1, 2, requires_grad=True)
    actual = compute_gradients(torch.compile(divide_complex, backend="spotweld"), *args)
    assert_meets_criterion(actual, lambda a, b: compute_gradients(divide_complex, a, b), *args)
