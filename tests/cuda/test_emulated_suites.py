"""The pattern, fault and fuzzer cases, through the CUDA target."""

import inspect
import random
import zlib

import pytest
import test_faults
import test_patterns
from fuzzing import check_program, draw_program
from mock_driver import H100, TINY, emulate_gpu


@pytest.fixture(autouse=True)
def gpu(request):
    """Each test has an order of threads of its own, and one of the two GPUs."""
    seed = zlib.crc32(request.node.name.encode())
    with emulate_gpu(TINY if seed % 2 else H100, seed) as driver:
        yield driver


# A GPU raises other exceptions than the CPU, which test_emulated_launches.py checks.
globals().update(
    (name, test)
    for module in (test_patterns, test_faults)
    for name, test in vars(module).items()
    if name.startswith("test_") and "pytest.raises" not in inspect.getsource(test)
)


@pytest.mark.parametrize("first", range(0, 75, 15))
def test_random_programs(gpu, first):
    for seed in range(first, first + 15):
        check_program(draw_program(random.Random(seed)))
    assert gpu.launches
