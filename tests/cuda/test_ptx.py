"""NVIDIA's assembler takes the PTX, and the PTX has the instructions that it should."""

import re
from importlib.metadata import distributions

import pytest
import torch
from assembling import run_ptxas, trace_cuda_graph
from mock_driver import emulate_gpu
from schedule_cases import CASES

from benchmarks.cases.workloads import SIZES, WORKLOADS
from spotweld import pipeline
from spotweld.codegen.cuda.device import Device
from spotweld.codegen.cuda.memory import remove_alignment
from spotweld.codegen.math import FUNCTIONS

pytestmark = pytest.mark.skipif(
    not any(distributions(name="nvidia-cuda-nvcc")), reason="ptxas is not installed"
)

WIDE = r"\.global(\.nc)?\.(v4\.b32|v2\.b64)"
# Their rows have an odd length, or their inputs are strided.
NARROW = {"cross_entropy", "nearest_centroid", "box_iou"}


def compile_module(function, *args, capability=90, on_host=()):
    graph = trace_cuda_graph(function, *args, on_host=on_host)
    with emulate_gpu(Device(capability, 132, 2048)):
        return pipeline.run_stages(graph).compiled_module


def compile_to_ptx(function, *args, capability=90):
    return compile_module(function, *args, capability=capability).code["cuda:0"].ptx


@pytest.mark.parametrize("capability", [75, 80, 90])
@pytest.mark.parametrize("name", WORKLOADS)
def test_benchmarks_have_wide_accesses_and_no_spills(name, capability):
    with torch.device("meta"):
        function, args = WORKLOADS[name](SIZES["large"])
    ptx = compile_to_ptx(function, *args, capability=capability)
    assert not any(usage.spilled_bytes for usage in run_ptxas(ptx, capability))
    assert ".local" not in ptx
    assert name in NARROW or re.search(WIDE, ptx)


@pytest.mark.parametrize("name", CASES)
def test_every_schedule_assembles(name):
    function, make_arguments, _ = CASES[name]
    code = compile_module(function, *make_arguments(), capability=80).code["cuda:0"]
    run_ptxas(code.ptx, 80)
    unaligned = code.device.compile_to_ptx(remove_alignment(code.variants[0].source))
    assert not re.search(r"\.global(\.nc)?\.v\d", unaligned)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_math_calls_no_library_and_is_never_approximate(dtype):
    def apply_math_ops(x, y):
        binary = ("atan2", "pow", "fmod")
        named = [getattr(torch, name)(*(x, y)[: 1 + (name in binary)]) for name in FUNCTIONS]
        return *named, x / y, x.sqrt(), x.round(), x.floor(), x.long() // y.long()

    ptx = compile_to_ptx(
        apply_math_ops, *(torch.empty(7, dtype=dtype) for _ in range(2)), capability=75
    )
    run_ptxas(ptx, 75)
    assert not re.search(r"\.extern \.func(?! __assertfail)|\.approx|\.ftz|\.full", ptx)


def test_the_assembler_may_not_fuse_two_ops():
    """It contracts only a multiplication and an addition that name no rounding."""
    ptx = compile_to_ptx(lambda x, y: x * y + y, torch.empty(64), torch.empty(64))
    assert "mul.rn.f32" in ptx and "add.rn.f32" in ptx and "fma" not in ptx


@pytest.mark.parametrize("capability", [75, 80, 120])
def test_max_is_one_instruction_from_sm_80(capability):
    ptx = compile_to_ptx(torch.maximum, torch.empty(64), torch.empty(64), capability=capability)
    run_ptxas(ptx, capability)
    assert ("max.NaN.f32" in ptx) == (capability >= 80)


@pytest.mark.parametrize(("rows", "is_narrow"), [(2**10, True), (2**22, False)])
def test_indices_are_narrow_only_where_they_fit(rows, is_narrow):
    with torch.device("meta"):
        args = torch.empty(rows, 1024), torch.empty(1024)
    source = compile_module(torch.add, *args).code["cuda:0"].variants[0].source
    types = set(re.findall(r"getelementptr float, ptr addrspace\(1\) %\w+, (\w+)", source))
    assert ("i64" not in types) == is_narrow


def test_a_scalar_on_the_host_is_passed_by_value():
    module = compile_module(lambda x, s: x * s + 1, torch.empty(64), torch.empty(()), on_host=[1])
    assert list(module.code) == ["cuda:0"]
    assert module.script.source.count("data_ptr") == 2
