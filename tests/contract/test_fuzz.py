"""Differential fuzzing. Each test is named by the seed of its program.

SPOTWELD_FUZZ_GRAPHS and SPOTWELD_FUZZ_SCRIPTS set how many run, and SPOTWELD_FUZZ_SEED the first
seed. With SPOTWELD_FUZZ_PRODUCTS=1, each has a matmul, attention or a convolution.
"""

import os
import random

import pytest
from fuzz_scripts import check_script
from fuzzing import check_program, draw_program


def get_seeds(variable, count):
    first = int(os.environ.get("SPOTWELD_FUZZ_SEED", "0"))
    return range(first, first + int(os.environ.get(variable, count)))


@pytest.fixture(scope="module")
def shrunk_kinds():
    return set()


@pytest.mark.parametrize("seed", get_seeds("SPOTWELD_FUZZ_GRAPHS", 120))
def test_graphs(seed):
    if reason := check_program(draw_program(random.Random(seed))):
        pytest.skip(reason)


@pytest.mark.parametrize("seed", get_seeds("SPOTWELD_FUZZ_SCRIPTS", 30))
def test_scripts(seed, shrunk_kinds):
    if report := check_script(seed, shrunk_kinds):
        pytest.fail(report, pytrace=False)
