"""A saved program equals eager over the declared range, and rejects sizes outside it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from guard_pages import copy_next_to_guard_page
from saving import NATIVE_TARGET, Model
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import spotweld
from spotweld.codegen.machine import get_portable_machines
from spotweld.command import main
from spotweld.frontend.export.saving import _list_feature_variants
from spotweld.graph.dtypes import bfloat16, int8

ROWS = [{0: Dim("rows", max=100)}, None]
EXPORTERS = pytest.mark.parametrize("exporter", [spotweld.export, torch.export.export])


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def load_export(tmp_path):
    def save_and_load(exported):
        spotweld.save(exported, tmp_path / "model.spotweld", targets=[NATIVE_TARGET])
        return spotweld.load(tmp_path / "model.spotweld")

    return save_and_load


@pytest.fixture
def check_calls(load_export):
    """Exports at the first of `calls`, and compares each with eager."""

    def check(model, calls, shapes, exporter=spotweld.export):
        program = load_export(exporter(copy.deepcopy(model), calls[0], dynamic_shapes=shapes))
        for args in calls:
            assert_close(program(*args), model(*args))
        return program

    return check


def make_calls(*row_counts):
    tensors = (torch.randint(-4, 5, (count, 32)) / 4 for count in row_counts)
    return [(copy_next_to_guard_page(x, True) if len(x) else x, None) for x in tensors]


@pytest.mark.parametrize("example", [6, 1])
def test_branches_on_a_size(example, check_calls):
    def branch(model, x, y):
        if x.shape[0] == 0:
            return x.new_ones(3, 32)
        return x * 2 if x.shape[0] > 1 and x.shape[0] != 77 else x - 1

    check_calls(Model(branch), make_calls(example, 0, 1, 2, 77, 100), ROWS)


def test_causal_attention_for_more_than_one_query(check_calls):
    def attend(model, query, key):
        return F.scaled_dot_product_attention(query, key, key, is_causal=query.shape[2] > 1)

    calls = [(torch.randn(1, 2, count, 16), torch.randn(1, 2, 9, 16)) for count in (6, 1, 2)]
    check_calls(Model(attend), calls, [{2: Dim("queries", min=1, max=9)}, None])


def test_variants_share_weights_and_buffers(check_calls, tmp_path):
    def branch(model, x, y):
        if x.shape[0] > 1:
            return F.linear(x, model.weight * 2) + model.total
        return F.linear(x, model.weight * 2) * model.total.add_(1)

    model = Model(branch, weight=torch.randint(-4, 5, (8192, 32)) / 4, total=torch.zeros(1))
    program = check_calls(model, make_calls(5, 1, 3, 1), ROWS)
    assert program.buffers["total"] == 2
    assert (tmp_path / "model.spotweld").stat().st_size < 1.25 * model.weight.nbytes


def test_results_whose_structure_depends_on_a_size(check_calls):
    model = Model(lambda _, x, y: (x.squeeze() * 2, x.shape[0], x.shape[0] > 1))
    check_calls(model, make_calls(5, 1, 0, 2), ROWS)


def test_unnamed_sizes_broadcast(check_calls):
    sizes = (4, 4), (1, 5), (5, 1), (1, 1), (0, 1)
    calls = [(torch.randn(first), torch.randn(second)) for first, second in sizes]
    program = check_calls(Model(lambda _, x, y: x + y), calls, [[Dim.DYNAMIC]] * 2)
    with pytest.raises(ValueError, match="must satisfy"):
        program(torch.ones(2), torch.ones(3))


@EXPORTERS
def test_sizes_0_and_1_inside_control_flow(exporter, check_calls):
    def branch(model, x, y):
        with torch.enable_grad():
            inner = x[:2].sum(0)
        return inner + torch.cond(x.sum() > -1e9, lambda t: t[:2].sum(0), lambda t: t.sum(0), (x,))

    check_calls(Model(branch), make_calls(5, 1, 0), ROWS, exporter)


@EXPORTERS
def test_a_loop_with_an_integer_counter(exporter, check_calls):
    def count(model, x, y):
        return torch.while_loop(lambda n, _: n < x.shape[0], lambda n, t: (n + 1, t + n), (0, x))

    check_calls(Model(count), make_calls(4, 9, 1), ROWS, exporter)


@EXPORTERS
def test_an_integer_argument(exporter, check_calls):
    calls = [(torch.arange(6.0), shift) for shift in (3, 1, -1, -4, 40)]
    model = Model(lambda _, x, shift: x.roll(shift) * (12 // shift))
    program = check_calls(model, calls, [None, Dim.DYNAMIC], exporter)
    with pytest.raises(ValueError, match="must satisfy y"):
        program(torch.arange(6.0), 0)


@EXPORTERS
def test_convolution_takes_its_whole_range(exporter, check_calls):
    shapes = [{0: Dim("batch", max=64), 2: Dim("height", min=4), 3: Dim("width", min=4)}]
    sizes = (2, 3, 100, 100), (16, 3, 8, 8), (1, 3, 4, 9), (64, 3, 4, 4)
    check_calls(nn.Conv2d(3, 8, 3), [(torch.randn(size),) for size in sizes], shapes, exporter)


def test_a_reshape_has_one_variant_whatever_divides_its_sizes(check_calls, caplog):
    model = Model(lambda _, x, y: x.reshape(x.shape[::-1]) * 2)
    calls = [(torch.randn(4, 8, length), None) for length in (34, 2, 4, 8, 16, 32, 1)]
    with caplog.at_level("INFO", "spotweld"):
        check_calls(model, calls, [{2: Dim("length", min=1, max=64)}, None])
    assert sum(message.startswith("tracing for") for message in caplog.messages) == 1


@EXPORTERS
def test_a_declared_minimum_is_enforced(exporter, check_calls):
    shapes = [{0: Dim("rows", min=2, max=50)}, None]
    program = check_calls(Model(lambda _, x, y: x * 2), make_calls(6, 2), shapes, exporter)
    with pytest.raises(ValueError, match=r"x.shape\[0\] is 1, but must be from 2 to 50"):
        program(*make_calls(1)[0])


@pytest.mark.parametrize("is_strict", [False, True])
def test_guards_need_neither_example_inputs_nor_a_call_stack(is_strict, tmp_path, capsys):
    class Branching(nn.Module):
        def forward(self, *args, count):
            x = args[0]["x"]
            return x + 1 if x.shape[0] % 3 == 0 and count != 4 else x - 1

    shapes = {"args": ({"x": [Dim.AUTO]},), "count": Dim.DYNAMIC}
    arguments = ({"x": torch.zeros(6)},), {"count": 7}
    exported = torch.export.export(Branching(), *arguments, dynamic_shapes=shapes, strict=is_strict)
    exported.example_inputs, path = None, tmp_path / "model.spotweld"
    # PyTorch leaves the guards out of `exported.module()` below a file with such a name.
    code = compile("spotweld.save(exported, path, targets=targets)", "torchao_user.py", "exec")
    exec(
        code, {"spotweld": spotweld, "exported": exported, "path": path, "targets": [NATIVE_TARGET]}
    )
    program = spotweld.load(path)
    assert program({"x": torch.zeros(9)}, count=7).equal(torch.ones(9))
    for size, count, message in (7, 7, "must satisfy"), (9, 4, "count"):
        with pytest.raises(ValueError, match=message):
            program({"x": torch.zeros(size)}, count=count)
    main(["info", str(path)])
    assert "% 3) == 0" in capsys.readouterr().out


def test_sizes_that_eager_rejects_are_refused(check_calls):
    def add_positions(model, x, y):
        if x.shape[0] > 50:
            raise ValueError("too long")
        return x.view(x.shape[0], -1, 8) + 1

    program = check_calls(Model(add_positions), make_calls(5, 1, 50), ROWS)
    for count in (0, 51):
        with pytest.raises(ValueError, match=f"is {count}, but must be from 1 to 50"):
            program(*make_calls(count)[0])


def test_sizes_that_cannot_be_covered_are_named():
    model = Model(lambda _, x, y: x if x.shape[0] > 1 or x.sum() > 0 else -x)
    with pytest.raises(spotweld.ExportError, match="for rows = 1, which eager accepts"):
        spotweld.export(model, make_calls(5)[0], dynamic_shapes=ROWS)
    model = Model(lambda _, x, y: sum(x[index] for index in range(x.shape[0])))
    with pytest.raises(spotweld.ExportError, match="rows is dynamic, but tracing fixes it"):
        spotweld.export(model, make_calls(9)[0], dynamic_shapes=ROWS)


def test_bad_declarations_are_named():
    model = Model(lambda _, x, y: x + 1)
    with pytest.raises(ValueError, match=r"x.shape\[0\] is 101, which does not fit rows"):
        spotweld.export(model, make_calls(101)[0], dynamic_shapes=ROWS)
    with pytest.raises(TypeError, match="not function"):
        spotweld.export(lambda x: x, (torch.ones(1),))


def test_keywords_collections_and_a_tensor_passed_twice(load_export):
    x, shapes = torch.ones(4), torch.export.ShapesCollection()
    shapes[x] = [Dim("length")]
    program = load_export(
        spotweld.export(Model(lambda _, x, y: x - y), (), {"y": x, "x": x}, shapes)
    )
    assert program(torch.ones(7), y=torch.zeros(7)).equal(torch.ones(7))


@EXPORTERS
def test_a_module_that_is_used_twice(exporter, load_export):
    norm, x = nn.BatchNorm1d(8), torch.randn(9, 8)
    model = nn.Sequential(norm, nn.ReLU(), norm)
    program = load_export(exporter(copy.deepcopy(model), (x,)))
    assert_close(program(x), model(x))
    assert_close(torch.from_numpy(program.buffers["0.running_var"]), norm.running_var)


def test_a_result_that_depends_only_on_weights(check_calls):
    model = Model(lambda m, x, y: (x * 2, m.scale.exp(), m.scale), scale=torch.tensor([2.5]))
    program = check_calls(model, make_calls(3), None)
    program(*make_calls(3)[0])[1].zero_()
    assert_close(program(*make_calls(3)[0])[1], model.scale.exp())


@EXPORTERS
def test_explaining_a_dynamic_export(exporter):
    exported = exporter(nn.Linear(8, 8), (torch.randn(4, 8),), dynamic_shapes=[{0: Dim("batch")}])
    report = spotweld.explain(exported)
    assert report.obstacles == [] and len(report.kernels) == 1


def test_vnni_is_used_without_bf16():
    machines = _list_feature_variants(get_portable_machines()["avx512"], {int8, bfloat16})
    assert [machine.dot_dtypes for machine in machines] == [{int8, bfloat16}, {int8}, set()]


def test_a_copy_that_is_a_view_at_size_1(check_calls):
    model = Model(lambda _, x, y: (x.t().contiguous().add_(1), x * 1))
    program = check_calls(model, make_calls(5), ROWS)
    (x, _), expected = make_calls(1)[0], torch.ones(1, 32)
    assert_close((program(x.zero_(), None)[1], x), (expected, expected))


def test_a_composite_op_with_its_own_path_for_size_0(check_calls):
    check_calls(Model(lambda _, x, y: torch.trapezoid(x, dim=0)), make_calls(5, 0, 1, 2), ROWS)


def test_an_op_that_needs_fixed_sizes_takes_a_short_range(check_calls):
    calls = [(torch.randn(size, size) + 9 * torch.eye(size), None) for size in (3, 2, 4)]
    size = Dim("size", min=2, max=4)
    check_calls(Model(lambda _, x, y: torch.linalg.inv(x)), calls, [(size, size), None])


def test_a_branch_with_several_dynamic_dimensions(check_calls):
    def branch(model, x, y):
        return torch.cond(x.sum() > 0, lambda t: t[0] * 2, lambda t: t[-1] * 3, (x,))

    calls = [(torch.randn(2, size, size + 1), None) for size in (4, 1, 9)]
    check_calls(Model(branch), calls, [{1: Dim("rows", min=1), 2: Dim("columns", min=2)}, None])


def test_medians_of_an_empty_tensor(load_export):
    exported = spotweld.export(Model(lambda _, x, y: x.median()), make_calls(5)[0], None, ROWS)
    assert load_export(exported)(torch.ones(0, 32), None).isnan()
    model = Model(lambda _, x, y: x[:, :0].median(0).values)
    with pytest.raises(ValueError, match="is 0, but must be from 1"):
        load_export(spotweld.export(model, make_calls(5)[0], None, ROWS))(torch.ones(0, 32), None)


def test_a_slice_that_two_lower_bounds_made_safe(check_calls):
    calls = [(torch.ones(size), None) for size in ((9, 5), (2, 1), (3, 1))]
    calls = [(copy_next_to_guard_page(x, True), y) for x, y in calls]
    shapes = [(Dim("rows", min=2), Dim("columns", min=1)), None]
    check_calls(Model(lambda _, x, y: x.flatten()[:3].sum()), calls, shapes)


def test_a_branch_on_a_negative_integer(check_calls):
    calls = [(torch.arange(6.0), number) for number in (3, 0, -1, -4)]
    model = Model(lambda _, x, number: x * number if number < 0 else x + number)
    check_calls(model, calls, [None, Dim.DYNAMIC])


def test_python_sees_the_rank_after_squeeze(check_calls):
    model = Model(lambda _, x, y: x.squeeze() * x.squeeze().dim() + x.clone().squeeze_(0).dim())
    check_calls(model, make_calls(5, 1), ROWS)
