"""The inlined elementary functions, against references of higher precision."""

import ctypes
import os
import runpy
from functools import cache
from pathlib import Path

import mpmath
import numpy as np
import pytest
import torch

from spotweld.codegen.llvm import Function, Module
from spotweld.codegen.machine import Machine, get_host_machine
from spotweld.codegen.math import FACTORS, FUNCTIONS
from spotweld.runtime.loader import Library

DTYPES = {"float": np.float32, "double": np.float64}
BINARY = {"atan2", "pow", "fmod"}
MAX_LANES = 64
HASWELL = Machine(
    get_host_machine().triple,
    "haswell",
    frozenset({"64bit", "sse", "sse2", "sse3", "ssse3", "sse4.1", "sse4.2", "avx", "avx2", "fma"}),
)
ULP_LIMITS = {
    "float": dict.fromkeys(FUNCTIONS, 2) | {"sigmoid": 4, "fmod": 0},
    "double": dict.fromkeys(FUNCTIONS, 4) | {"fmod": 0},
}

mp = mpmath.mp.clone()
mp.prec = 100
EXACT = {
    "exp2": lambda x: mp.power(2, x),
    "log2": lambda x: mp.log(x, 2),
    "pow": mp.power,
    "erfc": lambda x: mp.erfc(max(x, -30)),
}

every_function = pytest.mark.parametrize("name", FUNCTIONS)
every_element = pytest.mark.parametrize("element", DTYPES)


@pytest.fixture(params=["get_host_machine", "portable"])
def machine(request):
    if request.param == "get_host_machine":
        return get_host_machine()
    if not HASWELL.features <= get_host_machine().features:
        pytest.skip("needs AVX2")
    return HASWELL


def write_map(module, name, element, lanes):
    """Defines map_<name>(count, results, x, y)."""
    code = Function(module, f"map_{name}", ["i64", "ptr", "ptr", "ptr"])
    count, *arrays = code.parameters
    with code.emit_loop(0, count, lanes) as loop:
        result, *sources = (code.compute_address(array, element, loop.counter) for array in arrays)
        operands = [
            code.load(at, element, lanes) for at in sources[: 1 + (name in (*BINARY, "logaddexp"))]
        ]
        code.store(result, (FUNCTIONS | FACTORS)[name](*operands))
    code.finish()


@cache
def compile_map(machine, name, element, lanes):
    module = Module(machine.features)
    write_map(module, name, element, lanes)
    return Library(machine.compile_to_object(str(module)), [f"map_{name}"])


def evaluate(machine, name, operands, lanes=16):
    element = "float" if operands[0].dtype == np.float32 else "double"
    address = compile_map(machine, name, element, lanes).get_address(f"map_{name}")
    function = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * 3)(address)
    padded = [np.pad(operand, (0, -len(operand) % MAX_LANES)) for operand in operands]
    results = np.empty_like(padded[0])
    function(len(results), results.ctypes.data, padded[0].ctypes.data, padded[-1].ctypes.data)
    return results[: len(operands[0])]


def evaluate_in_float64(name, operands):
    with np.errstate(all="ignore"):
        wide = [operand.astype(np.float64) for operand in operands]
        # In torch these overflow before their results do, or lose the smallest subnormal.
        if name == "sigmoid":
            return np.exp(np.minimum(wide[0], 0)) / (1 + np.exp(-abs(wide[0])))
        if name in ("fmod", "sinh", "cosh", "log1p"):
            return getattr(np, name)(*wide)
    return getattr(torch, name)(*map(torch.from_numpy, wide)).numpy()


def draw_unary_samples(random, dtype, count):
    """Every magnitude, ordinary values, the ends of exp's range, and where results cancel."""
    info = np.finfo(dtype)
    signs = random.choice([-1, 1], count)
    groups = [
        np.frombuffer(random.bytes(count * info.bits // 8), dtype),
        random.uniform(-1, 1, count),
        random.normal(0, 3, count),
        random.normal(0, 40, count),
        signs * 2 ** random.uniform(-30, 45, count),
        signs * (1 + random.normal(0, 1, count) * 2 ** random.uniform(-info.nmant, 0, count)),
        signs * random.uniform(info.maxexp - 4, info.maxexp + info.nmant, count) * np.log(2),
        signs * random.uniform(info.maxexp - 4, info.maxexp + info.nmant, count),
        signs * np.round(2 ** random.uniform(0, 44, count)) * (np.pi / 2),
        signs * info.tiny * 2 ** random.uniform(-info.nmant, 4, count),
    ]
    return np.concatenate([group.astype(dtype) for group in groups])


@np.errstate(all="ignore")
def draw_samples(name, element, count):
    random, dtype = np.random.default_rng(0), DTYPES[element]
    x = draw_unary_samples(random, dtype, count)
    if name not in BINARY:
        return [x]
    y = random.permutation(draw_unary_samples(random, dtype, count))
    if name == "pow":
        # Spreads results over the finite range, and gives negative bases integer exponents.
        binades = random.uniform(-1.2, 1, len(x)) * np.finfo(dtype).maxexp
        exponents = (binades / np.log2(abs(x))).astype(dtype)
        y = np.where(
            random.random(len(x)) < 0.3, y, np.where(x < 0, np.round(exponents), exponents)
        )
    return [x, y]


def list_special_values(name, element):
    info = np.finfo(DTYPES[element])
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 3, 2.0**info.nmant + 1, 1e30]
    sizes += [info.max, np.inf, np.nan]
    values = np.array([*sizes, *(-float(size) for size in sizes)], info.dtype)
    return [grid.ravel() for grid in np.meshgrid(values, values)] if name in BINARY else [values]


@np.errstate(all="ignore")
def compute_ulp_errors(results, nearest, residual=0.0):
    """Returns the error from `nearest` plus `residual` ULP: inf for a wrong NaN, inf or sign."""
    rounded = nearest.astype(results.dtype)
    errors = abs((results - nearest) / get_ulp(rounded) - residual)
    errors = np.where(np.isfinite(rounded), errors, np.where(results == rounded, 0, np.inf))
    errors = np.where(
        np.isnan(results) | (np.signbit(results) != np.signbit(rounded)), np.inf, errors
    )
    return np.where(np.isnan(results) & np.isnan(rounded), 0, errors)


def get_ulp(values):
    below_largest = np.nextafter(np.finfo(values.dtype).max, 0)
    return np.spacing(np.minimum(abs(values), below_largest)).astype(np.float64)


@cache
def make_double_cases(name, count):
    """Returns operands, the results rounded to the nearest double, and their residuals in ULP."""
    operands = draw_samples(name, "double", count)
    nearest = evaluate_in_float64(name, operands)
    residual = np.zeros_like(nearest)
    if name != "fmod":
        exact = EXACT.get(name) or getattr(mp, name)
        for n in np.flatnonzero(
            np.isfinite(nearest) & (nearest != 0) & np.isfinite(operands).all(0)
        ):
            exact_value = exact(*(mp.mpf(operand[n]) for operand in operands))
            nearest[n] = float(exact_value)
            residual[n] = (exact_value - nearest[n]) / get_ulp(nearest[n])
    return operands, nearest, residual


def assert_within(limit, errors, operands):
    worst = errors.argmax()
    assert errors[worst] <= limit, f"{errors[worst]} ULP at {[x[worst] for x in operands]}"


@every_function
def test_float_accuracy(machine, name):
    operands = draw_samples(name, "float", 20_000)
    errors = compute_ulp_errors(
        evaluate(machine, name, operands), evaluate_in_float64(name, operands)
    )
    assert_within(ULP_LIMITS["float"][name], errors, operands)


@pytest.mark.skipif("SPOTWELD_EXHAUSTIVE" not in os.environ, reason="takes a minute a function")
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name not in BINARY])
@np.errstate(invalid="ignore")
def test_every_float(machine, name):
    """The reference is the double function, which the next test checks against mpmath."""
    worst, low_bits = 0, np.arange(2**14, dtype=np.uint32)
    for start in range(0, 2**32, len(low_bits)):
        x = (low_bits + np.uint32(start)).view(np.float32)
        reference = evaluate(get_host_machine(), name, [x.astype(np.float64)])
        worst = max(worst, compute_ulp_errors(evaluate(machine, name, [x]), reference).max())
    print(f"{name}: {worst:.2f} ULP")
    assert worst <= ULP_LIMITS["float"][name]


@every_function
def test_double_accuracy(machine, name):
    operands, nearest, residual = make_double_cases(name, 200)
    errors = compute_ulp_errors(evaluate(machine, name, operands), nearest, residual)
    assert_within(ULP_LIMITS["double"][name], errors, operands)


@every_function
@every_element
def test_special_values(machine, name, element):
    operands = list_special_values(name, element)
    results, expected = evaluate(machine, name, operands), evaluate_in_float64(name, operands)
    assert_within(ULP_LIMITS[element][name], compute_ulp_errors(results, expected), operands)
    exact = np.isin(expected, [0, 0.5, 1, -1, 2])
    np.testing.assert_array_equal(results[exact], expected[exact])


@every_element
def test_whole_results_are_exact(machine, element):
    info = np.finfo(DTYPES[element])
    exponents = np.arange(info.minexp - info.nmant, info.maxexp).astype(info.dtype)
    powers = np.ldexp(info.dtype.type(1), exponents.astype(int))
    digits = np.arange(11, dtype=info.dtype)
    tens = (10 ** np.arange(11)).astype(info.dtype)
    np.testing.assert_array_equal(evaluate(machine, "exp2", [exponents]), powers)
    np.testing.assert_array_equal(evaluate(machine, "log2", [powers]), exponents)
    np.testing.assert_array_equal(evaluate(machine, "log10", [tens]), digits)
    twos = np.full_like(exponents, 2)
    np.testing.assert_array_equal(evaluate(machine, "pow", [twos, exponents]), powers)
    bases, counts = (grid.ravel() for grid in np.meshgrid(np.arange(-15, 16), np.arange(7)))
    operands = [bases.astype(info.dtype), counts.astype(info.dtype)]
    np.testing.assert_array_equal(evaluate(machine, "pow", operands), bases**counts)


@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf", "sigmoid"])
@every_element
def test_bounded_functions_never_pass_one(machine, name, element):
    peaks = np.arange(8)[:, None] * (np.pi / 2) + np.linspace(-1e-3, 1e-3, 20_001)
    x = np.concatenate([peaks.ravel(), np.linspace(3, 40, 200_001)]).astype(DTYPES[element])
    assert abs(evaluate(machine, name, [x])).max() == 1


@every_function
@every_element
def test_bits_depend_on_neither_lane_count_nor_neighbours(machine, name, element):
    operands = draw_samples(name, element, 200)
    expected = evaluate(machine, name, operands)
    order = np.random.default_rng(1).permutation(len(expected))
    # These four reach every helper whose code varies with the lane count.
    for lanes in (1, 2, 4, 8, 32, 64) if name in ("exp", "log", "sin", "fmod") else (1,):
        results = evaluate(machine, name, [operand[order] for operand in operands], lanes)
        assert_within(0, compute_ulp_errors(results, expected[order]), [x[order] for x in operands])


@pytest.mark.parametrize(
    ("target", "lanes"),
    [
        (Machine("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"})), 4),
        (Machine("nvptx64-nvidia-cuda", "sm_80", frozenset()), 1),
    ],
    ids=["aarch64", "nvptx"],
)
@every_element
def test_compiles_elsewhere_without_library_calls(target, lanes, element):
    module = Module(target.features)
    for name in FUNCTIONS:
        write_map(module, name, element, lanes)
    lines = [line.split() for line in target.compile_to_assembly(str(module)).splitlines()]
    assert not [words for words in lines if ".extern" in words]
    assert all(words[1].startswith("spotweld_reduce") for words in lines if "bl" in words)


def test_constants_are_what_the_script_derives():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/derive_coefficients.py"))
    written = script["OUTPUT"].read_text()
    assert written.count(" = ") == len(script["RECIPES"])
    for name in ("PI", "TURN_BITS", "EXP", "EXP_TABLE", "LOG_TABLE", "SINE", "TANH_PIECES"):
        assert script["format_definition"](name) in written


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_logaddexp(machine, dtype):
    edges = np.array([np.inf, -np.inf, np.nan, 0, 1e30], dtype)
    values = np.append(np.random.default_rng(0).normal(0, 20, 40).astype(dtype), edges)
    x, y = (grid.ravel() for grid in np.meshgrid(values, values))
    expected, eps = torch.logaddexp(*torch.tensor(np.stack([x, y])).double()), np.finfo(dtype).eps
    np.testing.assert_allclose(evaluate(machine, "logaddexp", [x, y]), expected, 2 * eps, 2 * eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", sorted(FACTORS.keys() - {"logaddexp"}))
def test_a_part_of_an_activation(machine, name, dtype):
    edges = np.array([np.inf, -np.inf, 0], dtype)
    x = np.append(draw_unary_samples(np.random.default_rng(0), dtype, 2000), edges)
    x = -abs(x) if name in ("nonpositive_exp", "softmax_weight") else x
    wide, info = torch.from_numpy(x).double(), np.finfo(dtype)
    expected = torch.special.ndtr(wide) if name == "normal_cdf" else wide.exp()
    expected = (expected + (name == "one_plus_exp")).to(torch.from_numpy(x).dtype).numpy()
    # The last two are accurate only relative to 1.
    atol = 2 * info.smallest_subnormal if name.endswith("exp") else 2 * info.eps
    np.testing.assert_allclose(evaluate(machine, name, [x]), expected, 2 * info.eps, atol)
