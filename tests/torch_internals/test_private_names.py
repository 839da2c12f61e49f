"""The private parts of PyTorch that the frontend relies on still behave as it expects."""

import types

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from spotweld.torch_internals.ahead_of_time import (
    compile_ahead_of_time,
    create_output_code,
    has_mutation_after_graph,
    partition_by_min_cut,
)
from spotweld.torch_internals.dispatch import (
    OpOverload,
    get_schema,
    get_torch_decompositions,
    get_torch_python_kernel,
)
from spotweld.torch_internals.dynamo import get_dynamo_control_exceptions
from spotweld.torch_internals.patches import keep_unused_random_ops, patch_python_kernels
from spotweld.torch_internals.tensors import (
    get_example_value,
    get_expression,
    get_fake_mode,
    get_storage_id,
    get_suggested_format,
    get_value_range,
    is_fake,
    is_known,
    is_plain,
    use_real_tensors,
)

aten = torch.ops.aten


def trace_example(tensor):
    module = make_fx(lambda x: x + 1, tracing_mode="symbolic")(tensor)
    return module.graph.find_nodes(op="placeholder")[0].meta["val"]


def test_symbolic_sizes():
    size = trace_example(torch.ones(5)).shape[0]
    assert get_expression(size).is_Symbol and get_example_value(size * 2) == 10
    assert get_value_range(size + 1) == (3, float("inf"))
    assert is_known(size > 1) and not is_known(size == 5)
    assert not size.node.shape_env.guards


def test_fake_and_real_tensors():
    fake, real = trace_example(torch.ones(5)), torch.tensor(2.5)
    with get_fake_mode(fake):
        assert is_fake(torch.ones(1))
        with use_real_tensors():
            assert not is_fake(real + 1)


def test_properties_of_tensors():
    x = torch.ones(2, 3, 4, 5)
    assert is_plain(x) and not is_plain(x.to_sparse())
    assert not is_plain(x.cfloat().conj().imag)
    assert get_storage_id(x) == get_storage_id(x[1]) != get_storage_id(x.clone())
    assert get_suggested_format(x.permute(0, 3, 1, 2)) is torch.channels_last


def test_properties_of_ops():
    assert isinstance(aten.add.Tensor, OpOverload)
    assert get_schema(aten.add_.Tensor).is_mutable
    assert aten.rot90.default in get_torch_decompositions([aten.rot90])


def test_replaced_kernels_are_restored():
    op = aten.dropout.default
    original = get_torch_python_kernel(op)
    with patch_python_kernels({op: lambda x, p, train: x.sin()}):
        module = make_fx(lambda x: torch.dropout(x, 0.5, True), tracing_mode="symbolic")(
            torch.ones(3)
        )
    assert "sin" in module.code and get_torch_python_kernel(op) is original


@pytest.mark.parametrize("training", [False, True])
def test_ahead_of_time_compilation(training):
    seen = []

    def compiler(module, example_inputs):
        seen.append((module.code, has_mutation_after_graph()))
        return create_output_code(types.SimpleNamespace(run=lambda args: module(*args)))

    def partition(joint, inputs, **settings):
        return partition_by_min_cut(joint, inputs, [], [aten.sin], [aten.sin], [], **settings)

    def backend(module, inputs):
        with keep_unused_random_ops():
            settings = {"keep_inference_input_mutations": True, "partition_fn": partition}
            return compile_ahead_of_time(module, inputs, fw_compiler=compiler, **settings)

    def function(x):
        torch.rand(1)
        return x.sin().sin()

    x = torch.ones(3, requires_grad=training)
    torch.testing.assert_close(torch.compile(function, backend=backend)(x), function(x))
    [(code, mutates)] = seen
    assert "rand" in code and not mutates


def test_signals_to_dynamo():
    assert issubclass(
        torch._dynamo.exc.TensorifyScalarRestartAnalysis, get_dynamo_control_exceptions()
    )
