"""The saved-program fuzzer: exports, saves and loads a module, and calls it across its range.

It adds to the graph fuzzer's programs dynamic and derived sizes, an integer argument, buffers,
indices and lengths from data, branches on sizes, and control flow.
"""

import contextlib
import copy
import re
from dataclasses import dataclass, replace

import torch
from fuzz_products import ProductGenerator
from fuzz_programs import NAMES, Program, ProgramGenerator
from fuzz_rounding import ToleranceChecker
from guard_pages import copy_next_to_guard_page
from saving import NATIVE_TARGET
from torch.export import Dim

import spotweld

EXAMPLE_INTEGER = 2
INTEGERS = [0, 1, -1, 3, 50, -50]
MAX_ELEMENTS = 20_000


class SavedLines:
    """The families of lines that only this fuzzer generates. `n` is the integer argument."""

    def create_empty_program(self, dynamic):
        pool = [self.random.choice((2, 3, 4, 5, 6, 8, 9, 17, 34)) for _ in range(3)]
        shape = [self.random.choice(pool) for _ in range(self.random.randint(1, 3))]
        inputs = [self.draw_input(shape, False) for _ in range(self.random.randint(1, 3))]
        return Program(inputs, needs_grad=False, is_dynamic=True)

    def add_lines(self, min_lines, max_lines):
        super().add_lines(min_lines, min(max_lines, 6))

    def get_scope(self):
        return super().get_scope() | {"n": EXAMPLE_INTEGER}

    def format_assignment(self, name, expression):
        """Eager's kernels disagree where a factor below 3 leaves a size as it is or doubles it."""
        return super().format_assignment(
            name, re.sub(r"scale_factor=1\.", "scale_factor=3.", expression)
        )

    def list_families(self):
        saved_families = [self.index_by_number, self.index_by_number, self.select_by_mask]
        return [
            *super().list_families(),
            *saved_families,
            self.add_size_branch,
            self.add_control_flow,
        ]

    def add_output(self, expression):
        """Adds `expression` as an output only: export rejects many uses of data-dependent sizes."""
        if name := self.add(expression):
            del self.values[name]
            self.program.outputs.append(name)

    def index_by_number(self, a):
        d, b = self.pick_dimension(a), self.pick()
        scalar = f"{b}.nan_to_num(0, 1, 2).clamp(-9, 9).flatten()[:3].long().sum()"
        index, prefix = self.random.choice((f"{scalar}.item()", "n")), ":, " * d
        choices = [
            f"{a}.select({d}, {index}) * 1",
            f"{a}[{prefix}{scalar}]",
            f"{a}[{prefix}{index}:]",
            f"{a}[{prefix}1:{index}:{self.random.choice((1, 2))}] * 2",
            f"{a}.narrow({d}, {index}, 1) + 1",
            f"{a}.clone().select_scatter({a}.select({d}, 0) * 2, {d}, {index})",
            f"{a}.float() * (7 // {index})",
            f"{a}.roll(n, {d})",
        ]
        self.add_output(self.random.choice(choices))

    def select_by_mask(self, a):
        choices = [f"{a}[{a} > 0]", f"({a} > 1).nonzero()", f"{a}[{a} > 0][1:3]"]
        count = int((self.values[a] > 0).sum())
        choices += [f"torch.stack(({a}[{a} > 0].float(), torch.arange({count}.0)))"] * (count > 1)
        if self.values[a].dim():
            self.add_output(self.random.choice(choices))

    def add_size_branch(self, a):
        size = self.random.choice((f"{a}.size({self.pick_dimension(a)})", "n"))
        test = self.random.choice(("> 1", "== 1", "> 0", "% 2 == 0", "< 7"))
        choices = [f"({a} * 2 if {size} {test} else {a}.flip(0))"] * 3
        choices.append(f"({a}.amax() if {size} {test} else {a}.new_ones(()))")
        self.add(self.random.choice([*choices, f"{a}.squeeze()", f"{a} * min({size}, 2)"]))

    def add_control_flow(self, a):
        if not self.values[a].dim() or self.values[a].dtype is torch.bool:
            return
        test = self.random.choice((f"({a} > 0).sum() > 2", f"{a}.size(0) > 1", "n > 0"))
        branch = self.random.choice(("t[:2].amax(0)", "t[-1] * 2", "t.flip(0)[0] + 1"))
        bound = self.random.choice((f"{a}.size(0)", "2"))
        choices = [
            f"cond({test}, lambda t: {branch}, lambda t: t[0] * 3, ({a}.contiguous(),))",
            f"while_loop(lambda i, t: i < {bound}, lambda i, t: (i + 1, t.roll(1, 0) + 1), "
            f"(0, {a}.clone(memory_format=torch.contiguous_format)))[1]",
        ]
        self.add(self.random.choice(choices))


def run_cond(test, if_true, if_false, operands):
    """Eager's own `torch.cond` compiles its branches, which would take most of the time."""
    if torch.compiler.is_exporting():
        return torch.cond(test, if_true, if_false, operands)
    return (if_true if test else if_false)(*operands)


def run_while_loop(test, body, carried):
    if torch.compiler.is_exporting():
        return torch.while_loop(test, body, carried)
    carried = [item.clone() if torch.is_tensor(item) else item for item in carried]
    while test(*carried):
        carried = body(*carried)
    return carried


CONTROL_FLOW = {"cond": run_cond, "while_loop": run_while_loop}


class PlainSavedGenerator(SavedLines, ProgramGenerator):
    def get_scope(self):
        return super().get_scope() | CONTROL_FLOW


class ProductSavedGenerator(PlainSavedGenerator, ProductGenerator):
    pass


@dataclass
class Case:
    program: Program
    # For each example size that is dynamic: its kind, lower and upper bound, factor and offset.
    sizes: dict
    buffer_indices: set
    is_plain_export: bool

    def __str__(self):
        settings = f"{self.sizes} buffers={self.buffer_indices} plain={self.is_plain_export}"
        return f"{settings}\n{self.program}"


def draw_case(random):
    program = (ProductSavedGenerator if random.random() < 0.15 else PlainSavedGenerator)(
        random, True
    ).draw()
    program.outputs = [*dict.fromkeys(program.outputs)]
    program = remove_unused_lines(program)
    candidates = sorted({size for item in program.inputs for size in item.shape if size > 1})
    sizes = {}
    for size in random.sample(candidates, min(len(candidates), random.choice((0, 1, 1, 1, 2)))):
        factor, offset = random.choice([(1, 0)] * 4 + [(2, size % 2), (1, 1)])
        factor, offset = (factor, offset) if (size - offset) // factor > 1 else (1, 0)
        kind = "named" if (factor, offset) != (1, 0) or random.random() < 0.8 else "unnamed"
        lower, upper = random.choice((0, 0, 1, 2)), size + random.choice((1, 7, 30))
        sizes[size] = kind, lower, upper, factor, offset
    static = (n for n, item in enumerate(program.inputs) if n and not sizes.keys() & {*item.shape})
    buffer_indices = {index for index in static if random.random() < 0.6}
    return Case(program, sizes, buffer_indices, random.random() < 0.2)


def remove_unused_lines(program):
    """Removes dead lines, whose errors a saved program is not guaranteed to raise."""
    lines = []
    for line in reversed(program.lines):
        defined = re.match(r"(v\d+) =", line)
        if not defined or re.search(rf"\b{defined[1]}\b", " ".join(lines + program.outputs)):
            lines.insert(0, line)
    return replace(program, lines=lines)


class FuzzModule(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        scope = NAMES | CONTROL_FLOW
        exec(case.program.format_source().replace("function(", "function(n, ", 1), scope)
        self.function, self.input_count = scope["function"], len(case.program.inputs)
        for index in case.buffer_indices:
            self.register_buffer(f"x{index}", case.program.inputs[index].make(index).contiguous())

    def forward(self, n, tensors):
        inputs = [
            getattr(self, f"x{index}", tensors.get(f"x{index}"))
            for index in range(self.input_count)
        ]
        return self.function(n, *inputs)


def make_arguments(case, values, seed, integer=EXAMPLE_INTEGER):
    """`values` has, for some of the example's sizes, the value of its Dim."""
    sizes = {
        size: value * case.sizes[size][3] + case.sizes[size][4] for size, value in values.items()
    }
    return integer, {
        f"x{index}": resized.make(seed + index).clone(memory_format=torch.contiguous_format)
        for index, item in enumerate(case.program.inputs)
        for resized in [replace(item, shape=[sizes.get(size, size) for size in item.shape])]
        if index not in case.buffer_indices
    }


def make_dynamic_shapes(case):
    def make_dim(size):
        kind, lower, upper, factor, offset = case.sizes[size]
        if kind == "unnamed":
            return Dim.DYNAMIC(min=lower, max=upper)
        root = Dim(f"size{size}", min=lower, max=upper)
        scaled = root if factor == 1 else factor * root
        return scaled + offset if offset else scaled

    dims = {size: make_dim(size) for size in case.sizes}
    shapes = {
        name: [dims.get(size, Dim.STATIC) for size in tensor.shape]
        for name, tensor in make_arguments(case, {}, 0)[1].items()
    }
    return Dim.DYNAMIC if has_integer_use(case) else None, shapes


def has_integer_use(case):
    return bool(re.search(r"\bn\b", case.program.format_source()))


def list_calls(case):
    """Yields the example, and then each Dim at its ends, at 1 and 2, and beside the others."""
    yield make_arguments(case, {}, 0)
    points = [{}]
    for size, (_, lower, upper, _, _) in case.sizes.items():
        points += [
            {size: value} for value in sorted({0, 1, 2, 3, 7, upper}) if lower <= value <= upper
        ]
    for value in (0, 1) if len(case.sizes) > 1 else ():
        points.append({size: max(value, spec[1]) for size, spec in case.sizes.items()})
    for seed, point in enumerate(points, 1):
        yield make_arguments(case, point, 10 * seed)
    for seed, integer in enumerate(INTEGERS if has_integer_use(case) else ()):
        yield make_arguments(case, points[seed % len(points)], seed, integer)


def call_on_copies(function, arguments, copy_tensor=torch.clone):
    """Returns the results and then the arguments after the call, or else the exception."""
    integer, tensors = arguments
    tensors = {name: copy_tensor(tensor) for name, tensor in tensors.items()}
    try:
        with torch.no_grad():
            return [value.clone() for value in (*function(integer, tensors), *tensors.values())]
    except Exception as error:
        return error


def compare_results(actual, expected, rerun):
    if isinstance(expected, Exception):
        assert isinstance(actual, Exception), f"eager raises {expected!r}, but the program does not"
    elif isinstance(actual, Exception):
        raise AssertionError(f"the program raises {actual!r}, but eager does not") from actual
    else:
        checker = ToleranceChecker(rerun)
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            if not checker.is_within_tolerance(index, *pair):
                message = f"value {index}: {{}}".format
                torch.testing.assert_close(*pair, rtol=0, atol=0, equal_nan=True, msg=message)


def check_call(program, module, exported_module, arguments, at_the_end):
    def copy_to_guarded_memory(tensor):
        return copy_next_to_guard_page(tensor, at_the_end) if tensor.numel() else tensor

    before = copy.deepcopy(module)
    program.buffers = {name: module.get_buffer(name).clone() for name in program.buffers}
    expected = call_on_copies(module, arguments)
    has_empty_argument = not all(tensor.numel() for tensor in arguments[1].values())
    if (
        has_empty_argument
        and isinstance(expected, Exception)
        and str(expected) == "ZeroDivisionError"
    ):
        # An index `% size` into an empty dimension reaches no result, so no error is promised.
        call_on_copies(program, arguments, copy_to_guarded_memory)
        return

    def rerun_eager():
        results = call_on_copies(copy.deepcopy(before), arguments)
        return [] if isinstance(results, Exception) else results

    if exported_module is not None:
        # A plain export is only guaranteed to match its own exported module.
        exported_module.load_state_dict(before.state_dict(), strict=False)
        try:
            compare_results(call_on_copies(exported_module, arguments), expected, rerun_eager)
        except AssertionError:
            return
    compare_results(
        call_on_copies(program, arguments, copy_to_guarded_memory), expected, rerun_eager
    )
    for name, array in () if isinstance(expected, Exception) else program.buffers.items():
        buffer = module.get_buffer(name)
        actual = torch.frombuffer(bytearray(array.tobytes()), dtype=buffer.dtype).view(buffer.shape)
        torch.testing.assert_close(actual, buffer, rtol=0, atol=0, equal_nan=True)


def check_case(case, directory):
    """Returns why PyTorch cannot export the example, or None after checking every call."""
    module, path = FuzzModule(case), directory / "fuzz.spotweld"
    arguments, shapes = make_arguments(case, {}, 0), make_dynamic_shapes(case)
    exported = exported_module = None
    if case.is_plain_export:
        with contextlib.suppress(Exception):
            exported = torch.export.export(copy.deepcopy(module), arguments, dynamic_shapes=shapes)
            exported_module = copy.deepcopy(exported.module())
    try:
        exported = exported or spotweld.export(
            copy.deepcopy(module), arguments, dynamic_shapes=shapes
        )
    except spotweld.ExportError:
        raise
    except Exception as error:
        return f"{type(error).__name__}: {str(error)[:200]}"
    spotweld.save(exported, path, targets=[NATIVE_TARGET])
    program = spotweld.load(path)
    for index, call in enumerate(list_calls(case)):
        if max(tensor.numel() for tensor in call[1].values()) <= 20 * MAX_ELEMENTS:
            try:
                check_call(program, module, exported_module, call, at_the_end=index % 3 > 0)
            except AssertionError as error:
                sizes = {name: [*tensor.shape] for name, tensor in call[1].items()}
                raise AssertionError(f"n={call[0]} {sizes}: {error}") from error
    return None
