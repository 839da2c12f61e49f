"""Distinguishes a wrong result from one that differs from eager's only by rounding.

No fixed tolerance can: a sum that cancels, or a tie under a max, magnifies a rounding error without
limit. So when a result is not close to eager's, the program runs again in eager with other
roundings. The deviation of those runs from eager's result bounds that of a correct result.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# The difference that is always accepted, as a fraction of the largest element or of 1.
TOLERANCE = {torch.float64: 1e-13, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
MAX_RERUNS = 16
# A result may be this many times as far from eager's as a rerun is.
MARGIN = 4
# The noise in a rerun, in units of the epsilon of the dtype that an op computes in.
NOISE = 4


def _list_float_tensors(tree):
    leaves = tree_leaves(tree)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.dtype in TOLERANCE]


def _is_computing_op(op):
    is_random = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()
    return not (is_random or op.is_view or op._schema.is_mutable or "empty" in op.name())


class PerturbedRounding(TorchDispatchMode):
    """Computes each op that rounds in float64, with noise in its operands and in its result.

    Noise in the operands stands for another order of summation. An op whose result float64 finds
    exact is left alone, so ties between exact values stay ties.
    """

    def __init__(self, seed):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)
        self.is_all_float64 = True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        operands, kwargs = (args, kwargs or {}), kwargs or {}
        result = op(*args, **kwargs)
        results = _list_float_tensors(result)
        if not (results and _list_float_tensors(operands) and _is_computing_op(op)):
            return result
        if results[0].is_meta or results[0]._is_zerotensor():
            return result  # Autograd's placeholders for zeros have no data.
        is_float64 = results[0].dtype == torch.float64
        self.is_all_float64 &= is_float64
        try:
            exact = self.run_in_float64(op, operands, 0)
        except RuntimeError:
            return result  # The op has no float64 form for these arguments.
        if len(exact) == len(results) and not all(map(_is_same, results, exact)):
            epsilon = torch.finfo(torch.float64 if is_float64 else torch.float32).eps
            for output, wide_output in zip(
                results, self.run_in_float64(op, operands, NOISE * epsilon), strict=True
            ):
                if output.shape == wide_output.shape:
                    output.copy_(self.add_noise(wide_output, torch.finfo(output.dtype).eps))
        return result

    def run_in_float64(self, op, operands, noise):
        def widen(tensor):
            return self.add_noise(tensor.double(), noise) if tensor.dtype in TOLERANCE else tensor

        args, kwargs = tree_map_only(torch.Tensor, widen, operands)
        return _list_float_tensors(op(*args, **kwargs))

    def add_noise(self, tensor, noise):
        """Always returns a new tensor, since some ops write to operands without declaring it."""
        factors = torch.empty(tensor.shape, dtype=torch.float64, device="cpu")
        factors.uniform_(1 - noise, 1 + noise, generator=self.generator)
        return tensor * factors.to(tensor.device)


def _is_same(first, second):
    return first.shape == second.shape and compute_max_difference(first, second) == 0


def compute_max_difference(first, second):
    """Returns the maximum of `|first - second|`, which is infinite for a mismatched NaN or inf."""
    first, second = first.detach().double(), second.detach().double()
    is_same = (first == second) | (first.isnan() & second.isnan())
    differences = (first - second).abs().nan_to_num(torch.inf, torch.inf).masked_fill(is_same, 0)
    return float(differences.max()) if differences.numel() else 0


class ToleranceChecker:
    """`rerun` runs a program in eager, and returns all of its results in a list."""

    def __init__(self, rerun):
        self.rerun = rerun
        self.reruns = []

    def is_within_tolerance(self, index, actual, expected):
        """Returns whether rounding explains how `actual` differs from `expected` at `index`."""
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return False
        error = compute_max_difference(actual, expected)
        if error == 0:
            return True
        scale = max(float(expected.detach().double().nan_to_num(0, 0, 0).abs().max()), 1)
        tolerance = TOLERANCE.get(expected.dtype, 0)
        if error <= tolerance * scale:
            return True
        for results, is_all_float64 in map(self.get_rerun_for_seed, range(MAX_RERUNS)):
            if expected.dtype == torch.float64 and not is_all_float64:
                tolerance = TOLERANCE[torch.float32]
            rerun_value = results[index] if index < len(results) else None
            is_comparable = (
                isinstance(rerun_value, torch.Tensor) and rerun_value.shape == expected.shape
            )
            if is_comparable and error <= tolerance * scale + MARGIN * compute_max_difference(
                rerun_value, expected
            ):
                return True
        return False

    def get_rerun_for_seed(self, seed):
        if seed == len(self.reruns):
            with PerturbedRounding(seed) as mode:
                self.reruns.append((self.rerun(), mode.is_all_float64))
        return self.reruns[seed]
