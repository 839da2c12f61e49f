"""Which stream and which device a compiled function uses."""

from unittest import mock

import pytest
import torch
from torch._dynamo import graph_bytecode_inputs
from torch.testing import assert_close

from spotweld.frontend.backend import compile_graph_module
from spotweld.frontend.cache_keys import compute_cache_key
from spotweld.runtime import cuda_driver


class MockStream:
    def __init__(self, gpu, handle):
        self._gpu, self._handle = gpu, handle

    def __enter__(self):
        self._previous, self._gpu.stream = self._gpu.stream, self._handle

    def __exit__(self, *_):
        self._gpu.stream = self._previous


@pytest.mark.parametrize("requires_grad", [False, True])
def test_kernels_in_a_stream_context_are_launched_on_that_stream(gpu, requires_grad):
    def compute_on_stream(x):
        y = x.sin()
        # Dynamo records `torch.cuda.stream(stream)` as this annotation.
        with torch.fx.traceback.annotate({"stream": 1}):
            y = y.cos() * 2
        return y + x

    x, stream = torch.randn(64, requires_grad=requires_grad), MockStream(gpu, 7)
    with mock.patch.object(graph_bytecode_inputs, "get_external_object_by_index", {1: stream}.get):
        actual = torch.compile(compute_on_stream, backend="spotweld", fullgraph=True)(x)
    assert_close(actual, compute_on_stream(x))
    assert [launch.stream for launch in gpu.launches] == [0, 7, 0]


def test_stream_context_as_dynamo_records_it():
    stream, events = torch.Stream(device="cpu"), []

    def compute_on_stream(x):
        with stream:
            y = x.cos()
        return y + x

    x = torch.randn(4)
    context = mock.MagicMock(__enter__=lambda _: events.append("enter"))
    get_stream = mock.Mock(return_value=context)
    with mock.patch.object(graph_bytecode_inputs, "get_external_object_by_index", get_stream):
        actual = torch.compile(compute_on_stream, backend=compile_graph_module, fullgraph=True)(x)
    assert_close(actual, x.cos() + x)
    assert events == ["enter"]


@pytest.mark.parametrize(
    ("device", "index"), [(torch.device("cuda", 1), 1), ("cuda:2", 2), ("cuda", 0)]
)
def test_cache_key_describes_only_the_gpu_in_use_and_creates_no_context(device, index):
    module = torch.fx.symbolic_trace(lambda x: x.to(device))
    properties = mock.Mock(
        major=9, minor=0, multi_processor_count=132, max_threads_per_multi_processor=2048
    )
    get_properties = mock.Mock(return_value=properties)
    with (
        mock.patch.multiple(
            torch.cuda,
            is_available=lambda: True,
            current_device=lambda: 0,
            get_device_properties=get_properties,
        ),
        mock.patch.object(cuda_driver, "get_context") as create_context,
    ):
        key = compute_cache_key(module, [torch.ones(2)], None)
        properties.multi_processor_count = 108
        assert compute_cache_key(module, [torch.ones(2)], None) != key
    assert get_properties.call_args_list == [mock.call(index)] * 2
    assert not create_context.called
