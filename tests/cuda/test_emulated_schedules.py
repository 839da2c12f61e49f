"""Each schedule gives eager's values, with the same bits in any order of threads."""

import pytest
from agreement import assert_identical, check, copy_inputs, observe
from mock_driver import H100, TINY, emulate_gpu
from observation import list_kernels, record_compilations
from schedule_cases import CASES

from spotweld.codegen.cuda.generate import CudaTarget


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("device", [H100, TINY], ids=["h100", "tiny"])
def test_static(name, device):
    function, make_arguments, words = CASES[name]
    args = make_arguments()
    with emulate_gpu(device), record_compilations() as recorded:
        compiled = check(function, *args)
        first, second = (observe(compiled, copy_inputs(args))[0] for _ in range(2))
    for expected, actual in zip(first, second, strict=True):
        assert_identical(expected, actual)
    descriptions = [
        text
        for kernel in list_kernels(recorded)
        for text in CudaTarget(device).describe_schedules(kernel)
    ]
    assert device is TINY or any(words in text for text in descriptions), descriptions


@pytest.mark.parametrize("name", CASES)
def test_dynamic(name):
    function, make_arguments, _ = CASES[name]
    with emulate_gpu(TINY):
        check(function, *make_arguments(), dynamic=True)
