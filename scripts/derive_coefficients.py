"""Derives the constants of the elementary functions, and writes codegen/math/constants.py.

Run it with no arguments after changing a recipe. Polynomials list the constant term first.
"""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import mpmath

mp = mpmath.mp.clone()
mp.prec = 256

Real = Any
Curve = Callable[[Real], Real]
Numbers = tuple[float, ...]

OUTPUT = Path(__file__).parents[1] / "src/spotweld/codegen/math/constants.py"
PRECISION = {"float": 24, "double": 53}
GRID_POINTS = 256
TABLE_SIZE = 16  # One AVX-512 register of floats.
PIECE_TERMS = 6

# Where a function changes formula, which is also where its polynomials end.
SINE_LIMIT = {"float": 2.0**18, "double": 2.0**40}
SINH_SMALL = 1.0
TANH_SMALL = 0.625
ERF_SMALL = 0.9375
ERF_SATURATED = {"float": 4.0, "double": 6.0}
ERFC_SMALL = 0.5
ERFC_PIVOT = 4.0
ERFC_VANISHED = 27.5


def round_to_element(value: Real, element: str, direction: str = "n") -> float:
    return float(mp.fadd(value, 0, prec=PRECISION[element], rounding=direction))


def split_constant(value: Real, count: int, direction: str = "n") -> dict[str, Numbers]:
    """Splits `value` into a sum of `count` floats, for each precision.

    Rounding down gives every part the sign of `value`, which matters for zeros and infinities.
    """

    def generate_parts(remainder: Real, element: str) -> Iterator[float]:
        for _ in range(count):
            yield (part := round_to_element(remainder, element, direction))
            remainder -= part

    return {element: tuple(generate_parts(+value, element)) for element in PRECISION}


def find_alternating_peaks(errors: Sequence[Real], count: int) -> list[int]:
    runs = itertools.groupby(range(len(errors)), key=lambda index: errors[index] > 0)
    peaks = [max(run, key=lambda index: abs(errors[index])) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def run_remez(rows: Sequence[Sequence[Real]], goals: Sequence[Real]) -> list[Real]:
    """Returns the coefficients that minimise the largest |row . coefficients - goal|."""
    terms = len(rows[0])
    reference = [(len(rows) - 1) * n // terms for n in range(terms + 1)]
    while True:
        system = [[*rows[index], (-1) ** n] for n, index in enumerate(reference)]
        *coefficients, level = mp.lu_solve(system, [goals[index] for index in reference])
        errors = [mp.fdot(row, coefficients) - goal for row, goal in zip(rows, goals, strict=True)]
        if max(map(abs, errors)) <= abs(level) * 1.001:
            return coefficients
        reference = find_alternating_peaks(errors, terms + 1)


def round_sequentially(
    exact: Sequence[Real], rows: Sequence[Sequence[Real]], element: str
) -> Numbers:
    """Rounds each coefficient, and lets the later ones absorb the change by least squares."""
    columns = list(zip(*rows, strict=True))
    gram = mp.matrix([[mp.fdot(left, right) for right in columns] for left in columns])
    pending = list(exact)
    for n in range(len(pending) - 1):
        rounding_error = pending[n] - round_to_element(pending[n], element)
        for later, share in enumerate(mp.lu_solve(gram[n + 1 :, n + 1 :], gram[n + 1 :, n]), n + 1):
            pending[later] += rounding_error * share
    return tuple(round_to_element(coefficient, element) for coefficient in pending)


def fit(target: Curve, weight: Curve, low: Real, high: Real, terms: int, element: str) -> Numbers:
    """Returns the polynomial that minimises the largest |weight * (polynomial - target)|."""
    nodes = (mp.cospi(mp.mpf(2 * n + 1) / (2 * GRID_POINTS)) for n in range(GRID_POINTS))
    grid = [low + (high - low) * (1 - node) / 2 for node in nodes]
    weights = {x: abs(weight(x)) for x in grid}
    rows = [[weights[x] * x**power for power in range(terms)] for x in grid]
    return round_sequentially(
        run_remez(rows, [weights[x] * target(x) for x in grid]), rows, element
    )


def fit_per_element(
    target: Curve, weight: Curve, low: Real, high: Real, **terms: int
) -> dict[str, Numbers]:
    return {element: fit(target, weight, low, high, n, element) for element, n in terms.items()}


def fit_odd_tail(function: Curve, high: Real, **terms: int) -> dict[str, Numbers]:
    """Fits P such that function(x) = x + x^3 P(x^2)."""

    def compute_target(square: Real) -> Real:
        return (function(mp.sqrt(square)) / mp.sqrt(square) - 1) / square

    return fit_per_element(
        compute_target,
        lambda square: square / (1 + square * compute_target(square)),
        0,
        high**2,
        **terms,
    )


def fit_exp_tail(reach: Real, relative_to: Curve, **terms: int) -> dict[str, Numbers]:
    """Fits P such that exp(x) = 1 + x + x^2 P(x)."""
    return fit_per_element(
        lambda x: (mp.expm1(x) - x) / x**2, lambda x: x**2 / relative_to(x), -reach, reach, **terms
    )


def fit_exp2_slope() -> dict[str, Numbers]:
    """Fits P such that 2^x = 1 + x P(x)."""
    return fit_per_element(
        lambda x: (2**x - 1) / x, lambda x: x / 2**x, -0.5, 0.5, float=6, double=11
    )


def fit_log_tail(low: Real, high: Real, **terms: int) -> dict[str, Numbers]:
    """Fits P such that log(1 + x) = x + x^2 P(x)."""
    return fit_per_element(
        lambda x: (mp.log1p(x) - x) / x**2, lambda x: x**2 / mp.log1p(x), low, high, **terms
    )


def fit_atanh_tail() -> dict[str, Numbers]:
    """Fits P such that atanh(x) = x + x^3 / 3 + x^5 P(x^2), as far as a logarithm needs it."""

    def compute_target(square: Real) -> Real:
        return (mp.atanh(mp.sqrt(square)) / mp.sqrt(square) - 1 - square / 3) / square**2

    return fit_per_element(
        compute_target, lambda square: square**2, 0, (3 - mp.sqrt(8)) ** 2, float=3, double=7
    )


def fit_erf_near() -> dict[str, Numbers]:
    """Fits P such that erf(x) = x + x P(x^2)."""

    def compute_target(square: Real) -> Real:
        return mp.erf(mp.sqrt(square)) / mp.sqrt(square) - 1

    return fit_per_element(
        compute_target,
        lambda square: 1 / (1 + compute_target(square)),
        0,
        ERF_SMALL**2,
        float=7,
        double=12,
    )


def fit_erf_far(element: str, terms: int) -> Numbers:
    """Fits P such that erf(x) = 1 - 2^P(x - ERF_SMALL)."""

    def compute_erfc(offset: Real) -> Real:
        return mp.erfc(offset + ERF_SMALL)

    reach = ERF_SATURATED[element] - ERF_SMALL
    return fit(
        lambda offset: mp.log(compute_erfc(offset), 2), compute_erfc, 0, reach, terms, element
    )


def fit_normal_tail() -> Numbers:
    """Fits P such that a normal variable exceeds x with probability 2^(x P(x) - 1), in floats."""

    def compute_tail(x: Real) -> Real:
        return mp.ncdf(-x)

    return fit(
        lambda x: (mp.log(compute_tail(x), 2) + 1) / x,
        lambda x: x * compute_tail(x),
        0,
        6,
        8,
        "float",
    )


def fit_erfc_far() -> dict[str, Numbers]:
    """Fits P: erfc(x) = exp(-x^2) (1 + P((x - ERFC_PIVOT) / (x + ERFC_PIVOT))) / (1 + 2x)."""

    def compute_target(ratio: Real) -> Real:
        x = ERFC_PIVOT * (1 + ratio) / (1 - ratio)
        return mp.erfc(x) * mp.exp(x**2) * (1 + 2 * x) - 1

    low, high = ((x - ERFC_PIVOT) / (x + ERFC_PIVOT) for x in (ERFC_SMALL, ERFC_VANISHED))
    return fit_per_element(
        compute_target, lambda ratio: 1 / (1 + compute_target(ratio)), low, high, double=21
    )


def find_accurate_point(function: Curve, near: Real) -> float:
    """Returns a float close to `near` where `function` is almost exactly a float (Gal's method)."""
    start = round_to_element(near, "float")
    step = mp.ldexp(1, mp.frexp(start)[1] - PRECISION["float"])

    def compute_rounding_error(x: Real) -> Real:
        return abs((value := function(x)) - round_to_element(value, "float"))

    return float(min((start + n * step for n in range(-128, 129)), key=compute_rounding_error))


def build_log_table() -> tuple[Numbers, Numbers]:
    """Returns a reciprocal for each sixteenth of [1, 2), and minus its logarithm.

    The ends use 1 and 1/2, so nothing cancels around log(1). Entries in the upper half make up for
    the rounding of log(2), which is subtracted from them for arguments just below 1.
    """
    excess = round_to_element(mp.ln2, "float") - mp.ln2

    def compute_logarithm(inverse: Real) -> Real:
        return -mp.log(inverse) + (excess if inverse < mp.sqrt(0.5) else 0)

    middles = (1 + mp.mpf(n + 0.5) / TABLE_SIZE for n in range(1, TABLE_SIZE - 1))
    inverses = (
        1.0,
        *(find_accurate_point(compute_logarithm, 1 / middle) for middle in middles),
        0.5,
    )
    return inverses, tuple(
        round_to_element(compute_logarithm(inverse), "float") for inverse in inverses
    )


def fit_piece(function: Curve, low: Real, high: Real, centre: float | None = None) -> Numbers:
    """Returns a centre where `function` is correctly rounded, then a polynomial in the offset."""
    if centre is None:
        centre = find_accurate_point(function, (low + high) / 2)
    value = function(mp.mpf(centre))
    slope = fit(
        lambda offset: (function(centre + offset) - value) / offset,
        lambda offset: offset / function(centre + offset),
        low - centre,
        high - centre,
        PIECE_TERMS - 1,
        "float",
    )
    return (centre, round_to_element(value, "float"), *slope)


def build_piece_columns(
    function: Curve, edges: Sequence[Real], limit: float, lean: float = 0
) -> Any:
    """The first and last pieces are centred on 0 and `limit`, where results must be 0 and 1."""
    first = fit_piece(lambda x: function(x) - lean * x, 0, edges[0], centre=0.0)
    inner = (fit_piece(function, *ends) for ends in itertools.pairwise(edges))
    return tuple(
        zip(first, *inner, fit_piece(function, edges[-1], limit, centre=limit), strict=True)
    )


def fit_tanh_pieces() -> dict[str, Any]:
    """Four pieces to each binade of 1 + stretch * x, since tanh flattens as x grows."""
    stretch, limit = 1.625, 9.125
    edges = [(2 ** (n // 4) * (1 + mp.mpf(n % 4) / 4) - 1) / stretch for n in range(1, TABLE_SIZE)]
    table = build_piece_columns(mp.tanh, edges, limit)
    # Doubled, the sum starts at an exponent whose low bits are zero, so the first piece is entry 0.
    return {"limit": limit, "stretch": 2 * stretch, "start": 2.0, "shift": 21, "columns": table}


def fit_erf_pieces() -> dict[str, Any]:
    """Fits pieces of equal width. `lean` is the part of the first slope that a float drops."""
    stretch, limit = 3.8125, ERF_SATURATED["float"]
    edges = [mp.mpf(n - 0.5) / stretch for n in range(1, TABLE_SIZE)]
    lean = split_constant(2 / mp.sqrt(mp.pi), 2, "d")["float"][1]
    table = build_piece_columns(mp.erf, edges, limit, lean)
    return {"limit": limit, "stretch": stretch, "start": 2.0**23, "lean": lean, "columns": table}


def compute_turn_bits() -> tuple[int, ...]:
    """Returns 1 / 2 pi in 64-bit words, starting with the word before the binary point."""
    count = 20
    with mp.workprec(64 * (count + 1)):
        bits = int(mp.ldexp(1 / (2 * mp.pi), 64 * (count - 1)))
    return tuple((bits >> 64 * n) % 2**64 for n in reversed(range(count)))


def fit_sine_tail(element: str, terms: int) -> Numbers:
    # The multiple of pi is chosen with a rounded 1 / pi, so a remainder may pass pi / 2 a little.
    overshoot = SINE_LIMIT[element] * mp.ldexp(1, -PRECISION[element])
    return fit_odd_tail(mp.sin, mp.pi / 2 + overshoot, **{element: terms})[element]


RECIPES: dict[str, Callable[[], Any]] = {
    "LN2": lambda: split_constant(mp.ln2, 2),
    "LOG2_E": lambda: split_constant(1 / mp.ln2, 2),
    "LOG10_2": lambda: split_constant(mp.log10(2), 2, "d"),
    "LOG10_E": lambda: split_constant(1 / mp.ln10, 2),
    "THIRD": lambda: split_constant(mp.mpf(1) / 3, 2),
    "PI": lambda: split_constant(mp.pi, 3, "d"),
    "PI_NEAREST": lambda: split_constant(mp.pi, 2),
    "TURN_BITS": compute_turn_bits,
    "EXP": lambda: fit_exp_tail(mp.ln2 / 2, mp.exp, float=5, double=10),
    "EXPM1": lambda: fit_exp_tail(mp.ln2 / 2, mp.expm1, float=6, double=11),
    "EXP2": fit_exp2_slope,
    "EXP_TABLED": lambda: fit_exp_tail(mp.ln2 / 2 / TABLE_SIZE, mp.exp, float=2),
    "EXP_TABLE": lambda: tuple(
        round_to_element(mp.root(2**n, TABLE_SIZE), "float") for n in range(TABLE_SIZE)
    ),
    "LOG": lambda: fit_log_tail(mp.sqrt(0.5) - 1, mp.sqrt(2) - 1, float=9, double=21),
    "LOG_TABLED": lambda: fit_log_tail(-0.5 / TABLE_SIZE, 1 / TABLE_SIZE, float=4),
    "LOG_TABLE": build_log_table,
    "ATANH": fit_atanh_tail,
    "SINE_LIMIT": lambda: SINE_LIMIT,
    "SINE": lambda: {"float": fit_sine_tail("float", 4), "double": fit_sine_tail("double", 8)},
    "ASIN": lambda: fit_odd_tail(mp.asin, 0.5, float=5, double=12),
    "ATAN": lambda: fit_odd_tail(mp.atan, 1, float=9, double=20),
    "SINH_SMALL": lambda: SINH_SMALL,
    "SINH": lambda: fit_odd_tail(mp.sinh, SINH_SMALL, double=7),
    "TANH_SMALL": lambda: TANH_SMALL,
    "TANH": lambda: fit_odd_tail(mp.tanh, TANH_SMALL, float=5, double=11),
    "TANH_PIECES": fit_tanh_pieces,
    "ERF_SMALL": lambda: ERF_SMALL,
    "ERF_SATURATED": lambda: ERF_SATURATED,
    "ERF_NEAR": fit_erf_near,
    "ERF_FAR": lambda: {"float": fit_erf_far("float", 7), "double": fit_erf_far("double", 17)},
    "ERF_PIECES": fit_erf_pieces,
    "NORMAL_TAIL": fit_normal_tail,
    "ERFC_SMALL": lambda: ERFC_SMALL,
    "ERFC_PIVOT": lambda: ERFC_PIVOT,
    "ERFC_VANISHED": lambda: ERFC_VANISHED,
    "ERFC_FAR": fit_erfc_far,
}

HEADER = '''"""Written by scripts/derive_coefficients.py, which says what each constant means."""

from spotweld.codegen.math.pieces import Pieces

# fmt: off
'''


def format_bracketed(lines: Sequence[str], brackets: str) -> str:
    return "\n".join([brackets[0], *(textwrap.indent(line, "    ") for line in lines), brackets[1]])


def format_value(value: Any) -> str:
    if isinstance(value, dict) and "columns" in value:
        return "Pieces" + format_bracketed(
            [f"{key}={format_value(entry)}," for key, entry in value.items()], "()"
        )
    if isinstance(value, dict):
        return format_bracketed(
            [f'"{key}": {format_value(entry)},' for key, entry in value.items()], "{}"
        )
    if not isinstance(value, tuple) or len(repr(value)) <= 80:
        return repr(value)
    if isinstance(value[0], tuple):
        return format_bracketed([f"{format_value(row)}," for row in value], "()")
    return format_bracketed(
        textwrap.wrap(f"{repr(value)[1:-1]},", 88, break_on_hyphens=False), "()"
    )


def format_definition(name: str) -> str:
    return f"{name} = {format_value(RECIPES[name]())}\n"


if __name__ == "__main__":
    OUTPUT.write_text(HEADER + "".join(map(format_definition, RECIPES)))
