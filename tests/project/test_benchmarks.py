"""The benchmarks that need no C++ compiler still run, here on tiny cases."""

import runpy
import sys

import pytest


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("products --count 8 --gflop 0.001 --seconds 0", "8 cases"),
        ("wide --seed 0 --sizes small --only geglu --interfaces static --seconds 0", "2 cases"),
        ("planning --only fibonacci --nodes 50 100", "memory x"),
    ],
)
def test_a_benchmark(command, printed, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmarks", *command.split()])
    monkeypatch.setattr(sys, "path", [*sys.path])
    try:
        runpy.run_module("benchmarks", run_name="__main__")
    except SystemExit as stop:
        assert stop.code is None
    assert printed in capsys.readouterr().out
