"""Elementary functions, written inline for floats and doubles of any power-of-two lane count.

A lane's result depends on nothing but its own operands and the target's features.
"""

from collections.abc import Callable

from spotweld.codegen.llvm import Register
from spotweld.codegen.math.error_function import erf, erfc, normal_cdf
from spotweld.codegen.math.exponential import (
    exp,
    exp2,
    expm1,
    nonpositive_exp,
    one_plus_exp,
    sigmoid,
    softmax_weight,
)
from spotweld.codegen.math.hyperbolic import acosh, asinh, atanh, cosh, sinh, tanh
from spotweld.codegen.math.inverse_trigonometric import acos, asin, atan, atan2
from spotweld.codegen.math.logarithm import log, log1p, log2, log10, logaddexp
from spotweld.codegen.math.power import power
from spotweld.codegen.math.remainder import fmod
from spotweld.codegen.math.trigonometric import cos, sin, tan

FUNCTIONS: dict[str, Callable[..., Register]] = {
    "exp": exp,
    "exp2": exp2,
    "expm1": expm1,
    "log": log,
    "log2": log2,
    "log10": log10,
    "log1p": log1p,
    "sin": sin,
    "cos": cos,
    "tan": tan,
    "asin": asin,
    "acos": acos,
    "atan": atan,
    "atan2": atan2,
    "sinh": sinh,
    "cosh": cosh,
    "tanh": tanh,
    "asinh": asinh,
    "acosh": acosh,
    "atanh": atanh,
    "erf": erf,
    "erfc": erfc,
    "sigmoid": sigmoid,
    "pow": power,
    "fmod": fmod,
}
# These branch to a slow path for rare arguments.
BRANCHING = frozenset({"sin", "cos", "tan", "fmod"})
# Subexpressions of activations, softmax and scans. The last two have an absolute error bound
# (relative to 1), not a ULP bound.
FACTORS: dict[str, Callable[..., Register]] = {
    "logaddexp": logaddexp,
    "nonpositive_exp": nonpositive_exp,
    "one_plus_exp": one_plus_exp,
    "normal_cdf": normal_cdf,
    "softmax_weight": softmax_weight,
}
