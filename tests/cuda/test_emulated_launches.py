"""The calls to the CUDA driver, and their order."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from agreement import assert_close, assert_identical, check
from mock_driver import Result, emulate_gpu
from observation import record_compilations

from spotweld.codegen.cuda.device import Device
from spotweld.errors import CompilerError, FallbackWarning


def softmax(x):
    return x.softmax(-1)


def test_an_unaligned_view_gives_the_same_bits_from_code_compiled_then(gpu):
    memory = torch.randn(4 * 512 + 1)
    unaligned = memory[1:].view(4, 512)
    compiled = torch.compile(softmax, backend="spotweld")
    expected = compiled(unaligned.clone())
    assert len(gpu.loaded) == 1
    for _ in range(2):
        assert_identical(compiled(unaligned), expected)
    aligned_code, unaligned_code = gpu.loaded
    assert "global.nc.v4" in aligned_code and "global.nc.v" not in unaligned_code


@pytest.mark.parametrize("shape", [(3, 131), (7, 4100), (2, 2), (300, 64)])
def test_sizes_unlike_the_example(gpu, shape):
    compiled = torch.compile(softmax, backend="spotweld", dynamic=True)
    with record_compilations() as recorded:
        for x in (torch.randn(5, 128), torch.randn(shape), torch.randn(9, 120)):
            assert_close(compiled(x), softmax(x))
    first, second, third = (launch.ptx for launch in gpu.launches)
    assert len(recorded) == 1 and first == third and "global.nc.v4" in first
    assert (second == first) == (shape == (300, 64))


def test_an_empty_grid_is_not_launched(gpu):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(lambda x: x.nonzero() * 2 + 1, backend="spotweld", fullgraph=True)
        assert compiled(torch.zeros(5)).shape == (0, 1) and not gpu.launches
        assert compiled(torch.ones(2)).tolist() == [[1], [3]] and gpu.launches


def test_many_regions_are_split_at_the_limit_on_parameters(gpu):
    tensors = [torch.randn(300 + 4 * index) for index in range(150)]
    check(lambda *xs: torch._foreach_mul(xs, 3), *tensors)
    assert len(gpu.launches) == 2


def test_launches_follow_the_current_stream(gpu):
    compiled = torch.compile(softmax, backend="spotweld")
    for gpu.stream in (0, 0x7F00_0000_1230):
        compiled(torch.randn(8, 40))
        assert gpu.launches[-1].stream == gpu.stream


@pytest.mark.parametrize("contexts", [[], [0xD0]], ids=["none", "another"])
def test_a_thread_keeps_the_context_that_it_had(gpu, contexts):
    compiled, x = check(softmax, torch.randn(8, 40)), torch.randn(8, 40)

    def call():
        gpu.contexts.extend(contexts)
        return compiled(x), gpu.contexts

    with ThreadPoolExecutor(1) as pool:
        result, afterwards = pool.submit(call).result()
    assert_close(result, softmax(x))
    assert afterwards == contexts


@pytest.mark.parametrize("bad", [50, -51, 2**40])
def test_a_bad_index_is_a_device_side_assertion(gpu, bad):
    table, rows = torch.randn(50, 64), torch.randint(50, (90,))
    compiled = check(lambda table, rows: table[rows].sum(1), table, rows)
    rows[77] = bad
    with pytest.raises(RuntimeError, match="CUDA error: device-side assert triggered"):
        compiled(table, rows)
    assert "index" in gpu.assertions[0]


@pytest.mark.parametrize(
    "function",
    [
        "cuInit",
        "cuDeviceGetAttribute",
        "cuCtxPushCurrent",
        "cuModuleLoadData",
        "cuModuleGetFunction",
    ],
)
def test_a_failure_to_load_names_the_call(gpu, function):
    setattr(gpu, function, lambda *arguments: (Result.CUDA_ERROR_OUT_OF_MEMORY, None))
    with pytest.warns(FallbackWarning, match=f"OUT_OF_MEMORY.*{function}"):
        torch.compile(softmax, backend="spotweld")(torch.randn(8, 40))


def test_an_old_gpu_is_refused():
    with pytest.raises(CompilerError, match="sm_75"):
        Device(70, 80, 2048)


def test_code_is_plain_data():
    with emulate_gpu(), record_compilations() as recorded:
        check(softmax, torch.randn(8, 40), dynamic=True)
    (code,) = recorded[0].compiled_module.code.values()
    assert pickle.loads(pickle.dumps(code)) == code


def test_the_cpu_imports_nothing_of_cuda():
    program = (
        "import sys, spotweld.pipeline as pipeline; pipeline.get_target('cpu');"
        "assert not [m for m in sys.modules if m.startswith('spotweld') and 'cuda' in m]"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
