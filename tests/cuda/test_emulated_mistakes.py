"""The emulator detects injected barrier, alignment and bounds bugs."""

import pytest
import torch
from agreement import check
from schedule_cases import CASES

from spotweld.codegen.cuda import assumptions, loops, threads


def run(name):
    function, make_arguments, _ = CASES[name]
    check(function, *make_arguments())


@pytest.mark.parametrize("name", ["block_rows", "tiles", "long_scan"])
def test_a_missing_barrier(gpu, monkeypatch, name):
    monkeypatch.setattr(threads.Block, "emit_barrier", lambda self: None)
    with pytest.raises(AssertionError, match="not close"):
        run(name)


def test_overwriting_what_another_warp_has_yet_to_read(gpu, monkeypatch):
    monkeypatch.setattr(loops.RegionEmitter, "_wait_for_readers", lambda self, sweep: None)
    with pytest.raises(AssertionError, match="not close"):
        run("in_place_row")


def test_a_barrier_that_some_threads_skip(gpu, monkeypatch):
    barrier = threads.Block.emit_barrier

    def emit_divergent_barrier(self):
        with self.code.emit_if(self.thread < 32):
            barrier(self)

    monkeypatch.setattr(threads.Block, "emit_barrier", emit_divergent_barrier)
    with pytest.raises(RuntimeError, match="LAUNCH_FAILED"):
        run("block_rows")


def test_a_misaligned_vector(gpu, monkeypatch):
    monkeypatch.setattr(
        assumptions.Assumptions, "infer_alignment", lambda *arguments: arguments[-1]
    )
    with pytest.raises(RuntimeError, match="MISALIGNED_ADDRESS"):
        run("offset")


def test_an_access_past_the_end(gpu, monkeypatch):
    monkeypatch.setattr(loops, "_is_evenly_divisible", lambda *arguments: True)
    with pytest.raises(RuntimeError, match="ILLEGAL_ADDRESS"):
        check(lambda x: x + 1, torch.randn(255))
