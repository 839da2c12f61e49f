"""Runs the tests of CPU code for another processor, under qemu.

    python tests/saved/on_target.py avx2 [pytest options]
    python tests/saved/on_target.py neon [pytest options]

PyTorch stays on this processor. Each function that a test compares with eager is also saved for
the target, and an emulated Python runs that file. For NEON, SPOTWELD_ARM_PYTHON is the command that
scripts/emulate_arm.py prints. The tests are tests/codegen, unless the options name others.
"""

import collections
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import spotweld

ROOT = Path(__file__).parents[2]
PYTHONS = {
    "avx2": ["qemu-x86_64-static", "-cpu", "Haswell", sys.executable],
    "neon": os.environ.get("SPOTWELD_ARM_PYTHON", "").split(),
}
SERVER = """
import pickle, sys, spotweld
while sys.stdin.buffer.peek():
    path, arrays = pickle.load(sys.stdin.buffer)
    pickle.dump(spotweld.load(path, threads=2)(arrays), sys.stdout.buffer)
    sys.stdout.flush()
"""


class OnArrays(torch.nn.Module):
    """Calls `function` on a list of tensors whose dtypes NumPy supports."""

    def __init__(self, function, args):
        super().__init__()
        self.call = [function, args]

    def forward(self, tensors):
        (function, args), remaining = self.call, iter(tensors)
        tree = torch.utils._pytree
        args = tree.tree_map_only(torch.Tensor, lambda x: next(remaining).to(x.dtype), args)
        return [leaf for leaf in tree.tree_leaves(function(*args)) if torch.is_tensor(leaf)]


class Emulation:
    """The pytest plugin."""

    def __init__(self, target, directory):
        self.target, self.path = target, str(Path(directory) / "function.spotweld")
        self.counts, self.server = collections.Counter(), None

    def run(self, tensors):
        if self.server is None or self.server.poll() is not None:
            command, pipe = [*PYTHONS[self.target], "-B", "-c", SERVER], subprocess.PIPE
            environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
            self.server = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment)
        pickle.dump((self.path, [tensor.numpy() for tensor in tensors]), self.server.stdin)
        self.server.stdin.flush()
        return [*map(torch.as_tensor, pickle.load(self.server.stdout))]

    @torch.no_grad()
    def compare(self, agreement, function, args):
        inputs = [tensor.detach() for tensor in agreement.list_tensors(agreement.copy_inputs(args))]
        inputs = [tensor.float() if tensor.dtype is torch.bfloat16 else tensor for tensor in inputs]
        try:
            exported = torch.export.export(OnArrays(function, args), (inputs,))
            spotweld.save(exported, self.path, targets=[self.target])
        except spotweld.SaveError:
            self.counts["could not be saved"] += 1
            return

        def run_eager(widen):
            return agreement.list_tensors(function(*agreement.copy_inputs(args, widen)))

        for index, (actual, expected) in enumerate(
            zip(self.run(inputs), run_eager(False), strict=True)
        ):
            agreement.assert_close(
                actual.to(expected.dtype), expected, lambda n=index: run_eager(True)[n]
            )
        self.counts[f"agreed with eager on {self.target}"] += 1

    def pytest_sessionstart(self):
        import agreement

        assert_agrees = agreement.assert_agrees

        def assert_agrees_on_both(compiled, function, args, *extra_args, **options):
            assert_agrees(compiled, function, args, *extra_args, **options)
            self.compare(agreement, function, args)

        agreement.assert_agrees = assert_agrees_on_both

    def pytest_terminal_summary(self, terminalreporter):
        for outcome, count in self.counts.items():
            terminalreporter.line(f"{count} functions {outcome}")


def main(target="", *options):
    if not PYTHONS.get(target):
        return __doc__
    os.chdir(ROOT)
    with tempfile.TemporaryDirectory() as directory:
        return pytest.main(
            ["-o", "testpaths=tests/codegen", *options], [Emulation(target, directory)]
        )


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
