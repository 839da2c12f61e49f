"""What is fused, what is not, and what it saves."""

import pytest
import torch
import torch.nn.functional as F
from agreement import check
from observation import list_kernels, record_compilations

from spotweld.codegen.cpu.generate import HostTarget
from spotweld.codegen.machine import get_host_machine
from spotweld.fusion.merging import RejectReason
from spotweld.kernel.reuse import find_reuse
from spotweld.kernel.terms import Load

PRODUCTS_IN_LIBRARY = {"options": {"library_ops": ["mm"]}, "library": "mm"}


def compile_to_kernels(function, *args, **settings):
    with record_compilations() as seen:
        check(function, *args, **settings)
    return [list_kernels([compilation]) for compilation in seen]


def compile_to_single_kernel(function, *args):
    ((kernel,),) = compile_to_kernels(function, *args)
    return kernel


def collect_loads(region):
    return {
        term
        for sweep in region.sweeps
        for term in sweep.iterate_terms()
        if isinstance(term.op, Load)
    }


def lstm_cell(x, hidden, cell, from_input, from_hidden, bias):
    write, keep, fresh, show = (x @ from_input + hidden @ from_hidden + bias).chunk(4, 1)
    cell = keep.sigmoid() * cell + write.sigmoid() * fresh.tanh()
    return show.sigmoid() * cell.tanh(), cell


@pytest.mark.parametrize("batch", [3, 300])
def test_an_lstm_cell_and_its_backward_are_one_kernel_each(batch):
    shapes = [(batch, 10), (batch, 48), (batch, 48), (10, 192), (48, 192), (192,)]
    args = [(torch.randn(shape) / 4).requires_grad_() for shape in shapes]

    def count_kernels(function, args):
        return list(map(len, compile_to_kernels(function, *args, **PRODUCTS_IN_LIBRARY)))

    assert count_kernels(lstm_cell, [tensor.detach() for tensor in args]) == [1]
    assert count_kernels(lambda *args: lstm_cell(*args)[0], args) == [1, 1]
    # The returned cell state feeds the hidden state, so training has two segments.
    assert count_kernels(lstm_cell, args) == [1, 1, 1, 1]


@pytest.mark.parametrize("rows", [20, 700])
def test_layer_norm_backward_is_one_pass(rows):
    args = [torch.randn(shape, requires_grad=True) for shape in ((rows, 200), (200,), (200,))]
    _, (kernel,) = compile_to_kernels(lambda x, w, b: F.layer_norm(x, (200,), w, b), *args)
    assert len(kernel.phases[0]) == 1


@pytest.mark.parametrize(
    "norm",
    [lambda x: x.softmax(1), lambda x: F.layer_norm(x, (96,)), lambda x: F.rms_norm(x, (96,))],
)
def test_a_norm_is_one_loop_with_what_surrounds_it(norm):
    kernel = compile_to_single_kernel(
        lambda x, y: norm(x.tanh() + y).relu() * y, *torch.randn(2, 40, 96)
    )
    assert len(kernel.regions) == 1


def test_each_operand_of_a_chunk_is_loaded_once():
    def rotate(x, cos, sin):
        low, high = x.chunk(2, 1)
        return x * cos + torch.cat((-high, low), 1) * sin

    (region,) = compile_to_single_kernel(rotate, *torch.randn(3, 9, 64)).regions
    assert len(collect_loads(region)) == 6


def test_hundreds_of_ragged_pieces_in_any_order():
    def shuffle(x):
        pieces = (x * 2).split([1 + index % 3 for index in range(300)], 1)
        return torch.cat([piece + index for index, piece in enumerate(pieces[::-2])], 1).relu()

    compile_to_single_kernel(shuffle, torch.randn(3, 600))


def test_a_reduction_along_a_concat_needs_no_buffer():
    kernel = compile_to_single_kernel(
        lambda x, y: torch.cat((x, y * 2), 1).softmax(1), *torch.randn(2, 20, 50)
    )
    assert all(
        buffer.tensor or buffer.is_scratch
        for region in kernel.regions
        for buffer in region.collect_buffers()
    )


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimiser_step_is_one_launch_of_a_few_bodies(foreach):
    def step(weights, gradients):
        if foreach:
            torch._foreach_add_(weights, torch._foreach_mul(gradients, gradients), alpha=-0.1)
        else:
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.sub_(0.1 * gradient * gradient)

    shapes = [(2 + index, 3 + index % 5) for index in range(200)]
    kernel = compile_to_single_kernel(
        step, *([torch.randn(shape) for shape in shapes] for _ in range(2))
    )
    assert len(kernel.regions) == 200
    assert HostTarget(get_host_machine()).generate_listing(kernel).llvm.count("define ") <= 5


@pytest.mark.parametrize(
    "around",
    [
        lambda x: F.pad(x, (0, 0, 3, 3)),
        lambda x: torch.cat(x.chunk(3, 1)[::-1], 1)[torch.tensor([2, 0])],
    ],
)
def test_an_index_that_was_read_out_of_bounds_makes_no_address(around):
    args = torch.randn(24, 24, 24), torch.randint(24, (24, 24, 24))
    (kernels,) = compile_to_kernels(lambda x, index: around(x.gather(1, index)), *args)
    all_loads = [
        load for kernel in kernels for region in kernel.regions for load in collect_loads(region)
    ]
    lookups = [lookup for load in all_loads for lookup in load.operands]
    assert lookups
    assert not any(isinstance(lookup.op, Load) and lookup.op.margins for lookup in lookups)


def test_siblings_align_through_a_transpose_and_a_reshape():
    kernel = compile_to_single_kernel(
        lambda x: (x.t().amax(0), x.view(6, 5, 40).sum(2)), torch.randn(30, 40)
    )
    assert len(kernel.regions) == 1


def test_an_axis_is_never_identified_with_another_of_the_same_value():
    check(lambda x: (y := x.exp()) + y.t() + y.sum(0), torch.randn(40, 40))


def test_large_unrelated_results_are_not_held_together():
    def function(x):
        return x.expand(9000, 1024) + 1, x.expand(9001, 1024) * 2

    with record_compilations() as seen:
        check(function, torch.randn(1024))
    assert len(list_kernels(seen)) == 2
    assert [refusal.reason for refusal in seen[0].plan.refused] == [RejectReason.MEMORY]


def test_a_gather_moves_before_its_producer():
    kernel = compile_to_single_kernel(
        lambda x, at: x.exp()[at], torch.randn(5000, 16), torch.tensor([7, 2])
    )
    assert all(int(region.estimate_work()) < 5000 for region in kernel.regions)


def test_a_cache_update_writes_only_the_new_entries():
    def append(cache, new, position):
        cache[0].index_copy_(1, position, new * 2)
        cache[1, :, 7] = new[:, 0]

    args = torch.randn(2, 4, 4096, 16), torch.randn(4, 1, 16), torch.tensor([9])
    (kernels,) = compile_to_kernels(append, *args)
    assert (
        sum(int(region.estimate_work()) for kernel in kernels for region in kernel.regions) < 5000
    )


def test_inputs_can_swap():
    def swap(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)

    check(swap, torch.randn(100), torch.randn(100), identical=True)


def test_a_stencil_that_reads_what_it_overwrites():
    def relax(u):
        u[1:-1] = u[:-2] + u[2:]
        u.add_(u.roll(1, 1))

    check(relax, torch.randn(300, 300), identical=True)


def test_the_bodies_of_control_flow_are_fused():
    def body(count, a, b):
        for _ in range(300):
            a, b = b, a + b
        return count + 1, a, b

    def function(a, b):
        _, a, b = torch.while_loop(lambda count, a, b: count < 3, body, (torch.tensor(0), a, b))
        return torch.cond(a.sum() > 0, lambda: a * 2 + b, lambda: a - b * 2)

    with record_compilations() as seen:
        check(function, torch.arange(64), torch.arange(64) * 3, library="while_loop cond")
    assert [len(list_kernels([compilation])) for compilation in seen[0].nested] == [1, 1, 1, 1]


def test_a_result_overwrites_an_intermediate_only_when_nothing_else_needs_it():
    def function(x, w):
        returned, shifted, dead = x @ w, w @ x, x @ x
        return returned, returned.relu(), shifted.roll(1, 1) + shifted, dead.softmax(1)

    with record_compilations() as seen:
        check(function, *torch.randn(2, 40, 40) / 4, **PRODUCTS_IN_LIBRARY)
    reuse = find_reuse(seen[0].plan.graph, seen[0].steps)
    assert [new.tensor.origin.op for new in reuse] == ["aten._softmax.default"]


def test_a_pooling_window_is_never_stored():
    (kernels,) = compile_to_kernels(
        lambda x: F.max_pool2d(x.tanh(), 3, 2, 1), torch.randn(4, 8, 40, 40)
    )
    buffers = [
        buffer
        for kernel in kernels
        for region in kernel.regions
        for buffer in region.collect_buffers()
    ]
    assert max(buffer.count for buffer in buffers) <= 4 * 8 * 40 * 40


def test_a_scan_is_kept_for_a_later_sweep():
    check(lambda x: x.cumsum(1) * x.amin(1, keepdim=True), torch.randint(-9, 9, (5, 33)))


def test_a_scatter_of_rows_whose_columns_are_split():
    def function(x, rows):
        wide = x.repeat_interleave(3, 1)
        return torch.zeros_like(wide).index_add(0, rows, wide)

    check(function, torch.randint(9, (20, 300)), torch.randint(20, (20,)), identical=True)


def add_rows(x, table, rows):
    x.add_(table[rows])


def put_rows(x, table, rows):
    x[1:4] = table[rows[:3]]


@pytest.mark.parametrize("update", [add_rows, put_rows])
def test_a_bad_index_leaves_the_input_as_it_was(update):
    x = torch.zeros(5, 40)
    with pytest.raises(IndexError):
        torch.compile(update, backend="spotweld")(
            x, torch.ones(3, 40), torch.tensor([0, 9, 1, 2, 0])
        )
    assert not x.any()
