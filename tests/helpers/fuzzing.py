"""The graph fuzzer: compares Spotweld with eager on a call of a random function."""

import collections
import contextlib
import math
import os
import re
from dataclasses import replace

import torch
from agreement import assert_close, assert_same_strides
from fuzz_products import ProductGenerator
from fuzz_programs import MAX_ELEMENTS, NAMES, ProgramGenerator
from fuzz_rounding import ToleranceChecker

import spotweld

# The fraction of programs with a matmul, attention or a convolution. At 1, all have one.
PRODUCT_SHARE = float(os.environ.get("SPOTWELD_FUZZ_PRODUCTS", "0.15"))
# What is added to the sizes of a dynamic program's inputs for its second call.
GROWTH = 12
# The count, plus the fraction of checked programs, that may be skipped as `aot_eager` failures.
EXCUSED_ALLOWANCE, MAX_EXCUSED_SHARE = 2, 0.01
_PROCESS_COUNTS = collections.Counter()


def draw_program(random, dynamic=True, product_share=PRODUCT_SHARE):
    has_product = product_share and random.random() < product_share
    return (ProductGenerator if has_product else ProgramGenerator)(random, dynamic).draw()


def _compute_results(program, function, arguments):
    outputs = function(*arguments)
    roots = [output for output in outputs if output.requires_grad]
    leaves = [argument for argument in arguments if argument.requires_grad]
    seeds = [(torch.arange(root.numel()) % 3).view(root.shape).to(root) for root in roots]
    gradients = torch.autograd.grad(roots, leaves, seeds, materialize_grads=True) if roots else ()
    return outputs, arguments, gradients


def compare(program, compiled, function, grow):
    def flatten_results(outputs, arguments, gradients):
        return [*outputs, *arguments, *gradients]

    def run(function):
        return _compute_results(program, function, program.make_arguments(0, grow))

    try:
        expected_results = run(function)
    except (RuntimeError, IndexError, ValueError):
        return  # The program does not fit these sizes.
    actual_results = run(compiled)
    names = [*program.outputs, *(f"x{index}" for index in range(len(program.inputs)))]
    # Sums were verified to be exact for the original sizes, and need not be so for larger ones.
    exact = set() if grow else set(names) - program.inexact
    names += [f"gradient {index}" for index in range(len(expected_results[2]))]
    checker = ToleranceChecker(lambda: flatten_results(*run(function)))
    pairs = zip(
        names, flatten_results(*actual_results), flatten_results(*expected_results), strict=True
    )
    mismatches = {}
    for index, (name, actual, expected) in enumerate(pairs):
        if name in exact or not checker.is_within_tolerance(index, actual, expected):
            with _record_mismatch(mismatches, f"{name}, result {index}", actual):
                torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    for name, actual, expected in zip(
        program.outputs, actual_results[0], expected_results[0], strict=True
    ):
        with _record_mismatch(mismatches, f"the layout of {name}", torch.tensor(actual.stride())):
            assert_same_strides(actual, expected)
    if mismatches:
        raise MismatchError(mismatches, grow)


class MismatchError(AssertionError):
    """`mismatches` has a message and the wrong value, for each result that differs from eager."""

    def __init__(self, mismatches, grow):
        super().__init__("\n".join(f"{name}: {text}" for name, (text, _) in mismatches.items()))
        self.values = {(name, grow): value for name, (_, value) in mismatches.items()}


@contextlib.contextmanager
def _record_mismatch(mismatches, name, value):
    try:
        yield
    except AssertionError as error:
        mismatches[name] = str(error), value.detach()


def build_function(program):
    scope = dict(NAMES)
    exec(program.format_source(), scope)
    return scope["function"]


def _run(program, backend):
    function = build_function(program)
    torch._dynamo.reset()
    compiled = torch.compile(function, backend=backend, dynamic=program.is_dynamic)
    if program.is_traced and backend == "spotweld":
        compiled = spotweld.trace(function, *program.make_arguments())
    compare(program, compiled, function, 0)
    largest = max(math.prod(input_spec.get_sizes(GROWTH)) for input_spec in program.inputs)
    if program.is_dynamic and largest <= 4 * MAX_ELEMENTS:
        compare(program, compiled, function, GROWTH)


def _capture_error(program, backend):
    try:
        _run(program, backend)
    except Exception as error:
        return error
    return None


def is_same_failure(error, reference):
    """Whether `reference` has every wrong value that `error` has, or else is the same exception."""
    if not (isinstance(error, MismatchError) and isinstance(reference, MismatchError)):
        return reference is not None and _identify_error(error) == _identify_error(reference)
    try:
        for key, value in error.values.items():
            assert_close(value, reference.values[key])
    except (AssertionError, KeyError):
        return False
    return True


def _identify_error(error):
    """Dynamo wraps what a backend raises in an exception that names the backend."""
    cause = getattr(error, "inner_exception", error)
    return type(cause), str(cause).partition("\n")[0]


def _find_fault(program):
    """Returns the error of Spotweld or None, and whether PyTorch's tracing alone has it too."""
    error = _capture_error(program, "spotweld")
    return error, bool(error) and is_same_failure(error, _capture_error(program, "aot_eager"))


def _is_faulty(program):
    error, is_excused = _find_fault(program)
    return bool(error) and not is_excused


def _generate_smaller_programs(program):
    for index in range(len(program.outputs)):
        yield replace(program, outputs=program.outputs[:index] + program.outputs[index + 1 :])
    for index in reversed(range(len(program.lines))):
        later_uses = program.lines[index + 1 :] + program.outputs
        defined = re.match(r"(v\d+) =", program.lines[index])
        if not (defined and re.search(rf"\b{defined[1]}\b", " ".join(later_uses))):
            yield replace(program, lines=program.lines[:index] + program.lines[index + 1 :])


def check_program(program, counts=_PROCESS_COUNTS):
    """Returns a reason to skip if `aot_eager` fails in the same way, and None if nothing fails.

    On failure, it shows the shortest part of the program that still fails.
    """
    error, is_excused = _find_fault(program)
    counts.update(checked=1, excused=int(is_excused))
    if is_excused:
        max_excused = EXCUSED_ALLOWANCE + MAX_EXCUSED_SHARE * counts["checked"]
        assert counts["excused"] <= max_excused, f"too many are excused, {counts}:\n{program}"
        return f"aot_eager fails in the same way: {' '.join(str(error).split())[:200]}"
    if error:
        while smaller := next(filter(_is_faulty, _generate_smaller_programs(program)), None):
            program = smaller
        error = _capture_error(program, "spotweld") or error
        failure = AssertionError(f"{error}\n{program}")
        failure.program = program
        raise failure from error
    return None
