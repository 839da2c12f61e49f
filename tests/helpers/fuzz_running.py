"""Runs a script eagerly and compiled, and compares the values that it records.

A script imports the names in `__all__`. To run one that was saved to a file:

    python tests/helpers/fuzz_running.py script.py
"""

import contextlib
import os
import re
import sys
import tempfile
import warnings
from pathlib import Path
from traceback import extract_tb
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from fuzz_programs import Input
from fuzz_rounding import ToleranceChecker, compute_max_difference
from torch import nn
from torch.autograd import forward_ad, grad
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves
from torch.utils.checkpoint import checkpoint

from spotweld.errors import FallbackWarning

__all__ = ["F", "checkpoint", "forward_ad", "grad", "leaves", "memory_budget", "nn"]
__all__ += ["take_gradients", "tensor", "torch", "total", "weights"]

# Eager guarantees neither their strides nor their aliasing.
DERIVATIVES = ("gradients", "tangents")


def tensor(shape, dtype, seed, order=None, step=1, start=0):
    """Random multiples of a quarter. `order` lists the dimensions from the slowest in memory."""
    input_spec = Input(
        shape, dtype, order or list(range(len(shape))), step, start, is_special=False
    )
    return input_spec.make(seed).detach()


def weights(like):
    return (torch.arange(like.numel()) % 3 - 0.5).view(like.shape).to(like.dtype)


def total(tree, names=None):
    """A weighted sum of the floats in a tree, or in the named entries of a dictionary."""
    if names is not None:
        tree = [entry for name, entry in tree.items() if name in names.split()]
    floats = [leaf for leaf in tree_leaves(tree) if leaf.is_floating_point()]
    return sum(((value * weights(value)).double().sum() for value in floats), torch.tensor(0.0))


def leaves(args, model):
    return [value for value in (*args, *model.parameters()) if value.requires_grad]


def take_gradients(args, model):
    """Returns the gradients that have accumulated, and clears them."""
    named = {f"args[{n}]": value for n, value in enumerate(args)} | dict(model.named_parameters())
    gradients = {name: value.grad for name, value in named.items()}
    for value in named.values():
        value.grad = None
    return gradients


def memory_budget(fraction):
    """Limits saved activations to `fraction`, so that the backward pass recomputes the rest."""
    return torch._functorch.config.patch(activation_memory_budget=fraction)


NAMES = {name: globals()[name] for name in __all__}


class Observation(NamedTuple):
    """One recorded value. `facts` must equal eager's, and `value` must be close to eager's."""

    line: int
    subject: str
    path: str
    facts: dict
    value: torch.Tensor | None


class Observer:
    def __init__(self):
        self.observations = []
        self.outputs = []

    def record_subjects(self, **subjects):
        line, owners = sys._getframe(1).f_lineno, {}
        for subject, tree in subjects.items():
            if isinstance(tree, nn.Module):
                tree = dict([*tree.named_parameters(), *tree.named_buffers()])
            for keys, leaf in tree_flatten_with_path(tree)[0]:
                path, facts = subject + keystr(keys), {"is None": leaf is None}
                if leaf is not None:
                    facts |= {"dtype": leaf.dtype, "shape": list(leaf.shape)}
                if leaf is not None and subject not in DERIVATIVES:
                    facts |= _describe_layout_and_autograd(leaf, path, owners)
                value = None if leaf is None else leaf.detach().clone()
                self.observations.append(Observation(line, subject, path, facts, value))
                if subject == "outputs":
                    self.outputs.append((line, path, leaf))
        generator = {"state": hash(torch.get_rng_state().numpy().tobytes())}
        self.observations.append(Observation(line, "generator", "the generator", generator, None))

    def record_final_outputs(self):
        """Records the outputs again, which later steps may have written to."""
        for line, path, output in self.outputs:
            self.observations.append(
                Observation(line, "old outputs", f"{path} at the end", {}, output.detach())
            )


def _describe_layout_and_autograd(tensor, path, owners):
    facts = {"requires_grad": tensor.requires_grad}
    if tensor.numel():
        strides = zip(tensor.stride(), tensor.shape, strict=True)
        facts["strides"] = [stride for stride, size in strides if size > 1]
        facts["first in its memory"] = owners.setdefault(tensor.untyped_storage().data_ptr(), path)
    return facts


@contextlib.contextmanager
def _isolate_global_state():
    dtype, autocast_dtype = torch.get_default_dtype(), torch.get_autocast_dtype("cpu")
    with torch.random.fork_rng([]), torch.enable_grad(), warnings.catch_warnings():
        torch.manual_seed(0)
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", FallbackWarning)
        try:
            yield
        finally:
            torch.set_default_dtype(dtype)
            torch.set_autocast_dtype("cpu", autocast_dtype)


def _skip_compile(function, **options):
    return function


def compile_with_spotweld(function, **options):
    return torch.compile(function, backend="spotweld", **options)


def observe(source, compile=_skip_compile):
    """Runs the script `source`. Returns its observations, and its exception or None."""
    scope, observer = {}, Observer()
    try:
        exec(source, scope)
        with _isolate_global_state():
            scope["script"](compile, observer.record_subjects)
    except Exception as error:
        return observer.observations, error
    observer.record_final_outputs()
    return observer.observations, None


def can_run_in_eager(source):
    return observe(source)[1] is None


@contextlib.contextmanager
def _reset_compile_caches():
    """The disk cache starts empty too, so that a script does the same whatever ran before it."""
    torch.compiler.reset()
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.dict(os.environ, SPOTWELD_CACHE_DIR=directory),
    ):
        yield


def find_differences(source, compile=compile_with_spotweld):
    """Maps each kind of difference from eager to a description of its first instance."""
    expected, error = observe(source)
    if error:
        raise error
    with _reset_compile_caches():
        actual, error = observe(source, compile)
    paths = [observation.path for observation in actual]
    if paths != [
        observation.path for observation in (expected[: len(actual)] if error else expected)
    ]:
        return {"structure": "The paths of the recorded values differ from eager's."}
    descriptions = _compare(
        actual,
        expected,
        ToleranceChecker(lambda: [observation.value for observation in observe(source)[0]]),
    )
    if error:
        summary = f"{type(error).__name__}: {str(error).strip()[:1000]}"
        lines = [
            frame.lineno for frame in extract_tb(error.__traceback__) if frame.name == "script"
        ]
        descriptions[re.sub(r"\d+", "", summary)[:70]] = f"Line {lines[0]} raises {summary}"
    return descriptions


def _compare(actual_observations, expected_observations, checker):
    descriptions = {}
    for index, (actual, expected) in enumerate(
        zip(actual_observations, expected_observations, strict=False)
    ):
        location = f"Line {actual.line}, {actual.path}"
        fact = next(
            (name for name in actual.facts if actual.facts[name] != expected.facts[name]), None
        )
        if fact:
            description = (
                f"{location}: {fact}: {actual.facts[fact]}, and in eager {expected.facts[fact]}."
            )
            descriptions.setdefault(f"{actual.subject}: {fact}", description)
        elif _is_comparable(actual, expected) and not checker.is_within_tolerance(
            index, actual.value, expected.value
        ):
            max_difference = compute_max_difference(actual.value, expected.value)
            kind = (
                f"{actual.subject}: {'values' if max_difference < torch.inf else 'NaN or infinity'}"
            )
            descriptions.setdefault(kind, f"{location}: differs by {max_difference:.3g}.")
    return descriptions


def _is_comparable(actual, expected):
    if actual.value is None or expected.value is None:
        return False
    if actual.subject in DERIVATIVES and expected.value.dtype is torch.float16:
        # Autograd guarantees no order for a sum of gradients, so one that overflows may be NaN.
        overflowed = expected.value.isinf() & actual.value.isnan()
        actual.value[overflowed] = expected.value[overflowed]
    return True


if __name__ == "__main__":
    sys.exit("\n".join(find_differences(Path(sys.argv[1]).read_text()).values()) or None)
