"""Sizes and scalars that change between calls, or that depend on data."""

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_agrees, check, get_fallback_ops, record_graphs

SHAPES = [(5, 7, 11), (9, 6, 64), (6, 33, 17)]
PROGRAMS = {
    "pointwise": lambda x: (x * x[0] + x[..., :1]).tanh() / x.shape[1],
    "softmax": lambda x: (x.softmax(-1), x.log_softmax(1)),
    "norms": lambda x: (F.layer_norm(x, x.shape[-1:]), x.var(0), F.instance_norm(x)),
    "reductions": lambda x: (x.sum(), x.mean((0, 2)), x.max(1), x.cumsum(2)),
    "reshapes": lambda x: (x.flatten(1) * 2, x.mT.reshape(-1) + 1, x.sin().view(-1, x.size(2))),
    "slices": lambda x: (x[1:, ::2] * 2, x[:, -3:].exp(), x[-1] + x[x.size(0) // 2]),
    "cat_pad": lambda x: (torch.cat((x, x[:, 1:] * 2), 1).sin(), F.pad(x, (1, 2), "reflect")),
    "rearranged": lambda x: (x.flip(1).roll(3, 2), x.tril(), x.repeat(1, 2, 1)),
    "ranges": lambda x: x + torch.arange(x.size(2)) * x.size(0) ** -0.5,
    "indexing": lambda x: x[torch.arange(x.size(0)).flip(0)].gather(2, x.argmax(2, keepdim=True)),
    "pooling": lambda x: (F.max_pool2d(x, 2), F.avg_pool2d(x, 3, 1, 1)),
    "upsampling": lambda x: F.interpolate(x[None], scale_factor=2) + 1,
    "bilinear": lambda x: F.interpolate(x[None], (12, 13), mode="bilinear"),
    "products": lambda x: (x @ x.mT).relu() @ x,
    "loss": lambda x: F.cross_entropy(x.flatten(0, 1), x.flatten(0, 1).argmin(1)),
}


def assert_calls_agree(function, calls, graph_count=1, library="", dynamic=True):
    compiled = torch.compile(function, backend="spotweld", dynamic=dynamic, fullgraph=True)
    with record_graphs() as graphs:
        for args in calls:
            assert_agrees(compiled, function, args)
    assert len(graphs) == graph_count
    assert get_fallback_ops(graphs) == set(library.split())


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_compile_serves_every_size(name, request):
    if name == "pooling" and torch.__version__ < "2.13":
        reason = "the meta function of pooling in torch 2.11 guards on size % stride"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))
    assert_calls_agree(PROGRAMS[name], [[torch.randn(shape)] for shape in SHAPES])


@pytest.mark.parametrize("name", ["pointwise", "softmax", "reshapes", "slices", "products", "loss"])
def test_one_backward_serves_every_size(name):
    assert_calls_agree(PROGRAMS[name], [[torch.randn(s, requires_grad=True)] for s in SHAPES], 2)


def test_symbolic_strides_and_offsets():
    calls = [[torch.randn(n + 3, 3 * m)[2:, 1:m]] for n, m in ((4, 9), (7, 20))]
    assert_calls_agree(lambda x: (x.t() * 2, x[1:], x[1:] @ x.t()), calls)


def test_a_ragged_last_chunk():
    def function(x):
        return torch.cat([p[:, 0] - p.logsumexp(1) for p in x.flatten(0, 1).chunk(5)])

    assert_calls_agree(
        function, [[torch.randn(*shape, 24)] for shape in ((2, 19), (3, 11), (4, 7))]
    )


def test_a_size_that_happens_to_be_one_broadcasts():
    def function(x, y):
        return x[: x.size(0) // 2] + y

    compiled = torch.compile(function, backend="spotweld", dynamic=True)
    for rows, others in ((3, 5), (2, 6), (10, 5), (3, 4)):
        assert_agrees(compiled, function, [torch.randn(rows, 7), torch.randn(others, 7)])


def test_empty_and_single_rows():
    function = PROGRAMS["softmax"]
    compiled = torch.compile(function, backend="spotweld", dynamic=True)
    for rows in (3, 1, 0, 4):
        assert_agrees(compiled, function, [torch.randn(rows, 5, 6)])


def test_python_integers_that_change():
    calls = [[torch.randn(20, 9), n] for n in (3, 5, 17)]
    assert_calls_agree(lambda x, n: (x * n, x[n] + 1, x[:n].sum(0), x.roll(n, 0), x > n), calls)


def test_python_floats_that_change():
    calls = [[torch.randn(20, 9), scale] for scale in (0.3, -1.5, 1e-3)]
    assert_calls_agree(lambda x, scale: (x * scale + (1 - scale), x / scale), calls)


def test_floor_division_by_a_float_is_pythons():
    def function(x, real):
        return x * (real // 0.1), x + len(x) // 0.1, x - 3.0 // real

    compiled = torch.compile(function, backend="spotweld", dynamic=True)
    for rows, real in [(2, 1.0), (3, 0.1), (7, -2.5)]:
        x = torch.ones(rows)
        torch.testing.assert_close(compiled(x, real), function(x, real), rtol=0, atol=0)


def test_a_float_bound_that_changes():
    def function(x, cap):
        return x.clamp(-cap, cap) * x.sigmoid()

    compiled = torch.compile(function, backend="spotweld", dynamic=True)
    for cap in (0.5, 1.25, 3.5):
        assert_agrees(compiled, function, [torch.randn(7, 18) * 4, cap])


def test_sizes_that_depend_on_data():
    def function(x):
        selected = x[x[:, 0] > 0]
        return (selected * 2).sum(0), selected.softmax(1), (x > 1).nonzero() + 1, selected.mean()

    x = torch.randn(30, 4)
    assert_calls_agree(
        function, [[x], [-x], [x.abs()], [-x.abs()]], library="index nonzero _assert_scalar"
    )


def test_numbers_read_from_tensors():
    def function(x, count):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n <= x.size(0))
        return x[:n] * x.max().item(), torch.ones(n) * n

    compiled = torch.compile(function, backend="spotweld", fullgraph=True)
    for n in (3, 0, 1, 9):
        assert_agrees(compiled, function, [torch.randn(9), torch.tensor(n)])
    with pytest.raises(RuntimeError):
        compiled(torch.randn(9), torch.tensor(10**9))


def test_more_than_two_to_the_31_elements():
    def function(row):
        wide = row[:, None].expand(-1, 2**20).flatten()
        return wide.argmax(), wide[2**31 + 5 :: 2**20].sum()

    row = torch.zeros(2**11 + 2, dtype=torch.uint8)
    row[-1] = 9
    position, total = torch.compile(function, backend="spotweld")(row)
    assert (position, total) == (2**31 + 2**20, 9)


@pytest.mark.parametrize("dynamic", [False, True])
def test_cond(dynamic):
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin() * 2, lambda x: x.softmax(0), [x * 3]) + 1

    x = torch.rand(5, 6)
    assert_calls_agree(function, [[x], [-x]], library="cond", dynamic=dynamic)


def test_cond_with_gradients():
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, [x])

    compiled = torch.compile(function, backend="spotweld", fullgraph=True)
    for sign in (1, -1):
        assert_agrees(compiled, function, [(torch.rand(5, 6) * sign).requires_grad_()])


@pytest.mark.parametrize("steps", [0, 4])
def test_while_loop(steps):
    def function(x, limit):
        def body(count, y):
            return count + 1, (y * 0.5 + x).tanh()

        return torch.while_loop(lambda count, y: count < limit, body, (torch.tensor(0), x * 2))

    check(function, torch.randn(3, 9), torch.tensor(steps), library="while_loop")


def test_a_size_that_guards_make_a_multiple_serves_every_multiple():
    shapes = [(2, 24, 5, 7), (3, 40, 6, 9), (5, 16, 3, 11)]
    calls = [[torch.randn(shape).contiguous(memory_format=torch.channels_last)] for shape in shapes]
    assert_calls_agree(lambda x: (F.group_norm(x, 4), x.unflatten(1, (8, -1)).sum(2)), calls)


@pytest.mark.parametrize("groups", [(-1, 8), (8, -1)])
def test_the_largest_in_each_group_of_a_row(groups):
    calls = [[torch.randn(5, 64)], [torch.randn(7, 24)]]
    assert_calls_agree(lambda x: x.unflatten(1, groups).amax(2), calls)


def test_the_largest_of_a_selection_that_may_be_empty():
    def function(x):
        return x[x > 0].max(0)

    compiled = torch.compile(function, backend="spotweld", fullgraph=True)
    with record_graphs() as graphs:
        assert_agrees(compiled, function, [torch.arange(-3.0, 9)])
    assert "max" not in get_fallback_ops(graphs)
    with pytest.raises(IndexError):
        compiled(-torch.ones(12))


def test_a_gather_whose_table_size_no_loop_has():
    def function(table, indices):
        return F.pad(table[indices[:1] % table.size(0)], (1, 2), value=1).argmax()

    assert_calls_agree(function, [[torch.randn(n), torch.randint(99, (3,))] for n in (2, 14)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x + (n * 1103515245 + 12345) % 2147483647,
        lambda x, n: x[n * n * n % 7] * (n * n // 10**30 % 1000),
        lambda x, n: x.roll(n % 5) + min(n * n, 10**15),
        lambda x, n: x + x.size(0) ** 30 % 1009,
    ],
)
def test_python_integers_do_not_wrap(function):
    integers = 3, 1_700_000_000_000, 2**63 + 11, -(2**70) - 1
    assert_calls_agree(function, [[torch.arange(9 + size), n] for size, n in enumerate(integers)])


def test_integer_arguments_beyond_int64():
    compiled = torch.compile(lambda x, n: x * (n * n), backend="spotweld", dynamic=True)
    for n in (3, 4, 2**32 - 1, 5):
        assert compiled(torch.ones(2), n).equal(torch.ones(2) * (n * n))
    with pytest.raises((OverflowError, RuntimeError)):
        compiled(torch.ones(2), 2**40)


def test_constants_beyond_int64():
    def function(x):
        return x * 0x9E3779B97F4A7C15, x / 2**63, x.float() * (2**64 - 1), x.float() < 2**63

    check(function, torch.arange(-3, 9), library="div mul lt", identical=True)


def test_a_changing_integer_that_does_not_fit_the_dtype_is_refused():
    compiled = torch.compile(lambda x, n: x.clamp(max=n), backend="spotweld", dynamic=True)
    x = torch.arange(9, dtype=torch.int8)
    assert compiled(x, 5).equal(x.clamp(max=5))
    with pytest.raises(RuntimeError, match="without overflow"):
        compiled(x, 300)


def test_a_changing_float_beside_a_keyword():
    def function(x, y):
        return x.add(y, alpha=3), x.sub(y, alpha=3), x.div(y, rounding_mode="floor")

    compiled = torch.compile(function, backend="spotweld", dynamic=True)
    for scalar in (0.3, 1.5):
        assert_agrees(compiled, function, [torch.randn(9), scalar])


def test_a_float_that_is_computed_from_a_changing_integer():
    calls = [[torch.zeros(3).double(), 1_700_000_000_001 + n, 0.001 * n] for n in (2, 3)]
    compiled = torch.compile(lambda x, n, f: x + n * f, backend="spotweld", dynamic=True)
    for args in calls:
        assert compiled(*args).equal(args[0] + args[1] * args[2])
