"""Generates random PyTorch programs.

Values are small multiples of a quarter, so sums are exact in any order and results must match to
the bit. What is not exact (exp, softmax, a long product) is compared by tolerance and not reused.
"""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

FLOATS = [torch.float32] * 5 + [torch.float64, torch.bfloat16, torch.float16]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
SIZES = [1, 2, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 33, 64, 70, 130, 300]
LONG_SIZES = [1030, 4100, 40_001]
SPECIALS = [math.nan, math.inf, -math.inf, -0.0]
ALIASES = ["x0", "x0[1:]", "x0[..., :1]", "x0.transpose(0, -1)"]
NAMES = {"torch": torch, "F": F}
MAX_ELEMENTS = 400_000
EAGER_ERRORS = (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError)


@dataclass
class Input:
    shape: list
    dtype: torch.dtype
    order: list
    step: int  # Between elements of the fastest dimension.
    start: int
    is_special: bool
    fixed: tuple = ()  # The dimensions that keep their sizes when the others grow.

    def get_sizes(self, grow):
        return [
            size + grow * (size > 1 and n not in self.fixed) for n, size in enumerate(self.shape)
        ]

    def make(self, seed, grow=0):
        generator = torch.Generator().manual_seed(seed)
        shape = self.get_sizes(grow)
        count = math.prod(shape) * self.step + self.start
        data = torch.randint(-8, 9, (count,), generator=generator).double()
        if self.dtype.is_floating_point:
            data /= 4
            for special in SPECIALS if self.is_special else ():
                data[torch.rand(count, generator=generator) < 2 / max(count, 40)] = special
        stored = data.to(self.dtype)[self.start :: self.step]
        stored = stored.view([shape[dimension] for dimension in self.order])
        return stored.permute([self.order.index(dimension) for dimension in range(len(shape))])


@dataclass
class Program:
    inputs: list
    needs_grad: bool
    is_dynamic: bool
    is_traced: bool = False
    # A view of x0, and the index of the input that it replaces.
    alias: str = ""
    aliased: int = 0
    lines: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    inexact: set = field(default_factory=set)

    def format_source(self):
        parameters = ", ".join(f"x{index}" for index in range(len(self.inputs)))
        body = [*self.lines, f"return [{', '.join(self.outputs)}]"]
        return f"def function({parameters}):\n" + "".join(f"    {line}\n" for line in body)

    def make_arguments(self, seed=0, grow=0):
        tensors = [
            input_spec.make(seed + index, grow) for index, input_spec in enumerate(self.inputs)
        ]
        if self.alias:
            tensors[self.aliased] = eval(self.alias, {"x0": tensors[0]})
        grad_flags = (self.needs_grad and tensor.is_floating_point() for tensor in tensors)
        return [
            tensor.detach().requires_grad_(grad)
            for tensor, grad in zip(tensors, grad_flags, strict=True)
        ]

    def __str__(self):
        settings = f"grad={self.needs_grad} dynamic={self.is_dynamic} traced={self.is_traced}"
        alias = f"x{self.aliased}={self.alias or 'its own'}"
        return f"{self.inputs}\n{settings} {alias}\n{self.format_source()}"


class ProgramGenerator:
    """Generates a program one line at a time, keeping the lines that eager accepts."""

    def __init__(self, random, dynamic):
        self.random = random
        self.program = self.create_empty_program(dynamic)
        # Only the exact values are picked as operands.
        self.values = {f"x{n}": tensor for n, tensor in enumerate(self.program.make_arguments())}
        self.inexact_values = {}

    def create_empty_program(self, dynamic):
        random = self.random
        pool = [random.choice(SIZES) for _ in range(3)]
        if random.random() < 0.2:
            pool[0] = random.choice(LONG_SIZES)
        if random.random() < 0.03:
            pool[1] = 0
        shape = [random.choice(pool) for _ in range(random.randint(0, 4))]
        while math.prod(shape) > MAX_ELEMENTS:
            shape.pop()
        needs_grad = random.random() < 0.2
        inputs = [self.draw_input(shape, needs_grad) for _ in range(random.randint(1, 3))]
        is_dynamic = dynamic and random.random() < 0.2
        program = Program(inputs, needs_grad, is_dynamic)
        program.is_traced = not (needs_grad or is_dynamic) and random.random() < 0.25
        if len(inputs) > 1 and inputs[0].shape and random.random() < 0.2:
            program.alias, program.aliased = random.choice(ALIASES), len(inputs) - 1
        return program

    def draw_input(self, shape, needs_grad):
        random, shape = self.random, list(shape)
        if random.random() < 0.3:
            shape = [random.choice((size, 1)) for size in shape][random.randint(0, 1) :]
        order = list(range(len(shape)))
        if random.random() < 0.3:
            random.shuffle(order)
        dtype = random.choice([torch.float32, torch.float64] if needs_grad else DTYPES)
        is_special = not needs_grad and random.random() < 0.3
        return Input(
            shape,
            dtype,
            order,
            random.choice((1, 1, 1, 2, 3)),
            random.choice((0, 0, 3)),
            is_special,
        )

    def list_families(self):
        """Returns the methods that add a line, each repeated in proportion to its probability."""
        families = [self.add_pointwise] * 4 + [self.add_view, self.add_reduction] * 3
        families += [self.add_sort, self.add_complex_op, self.add_scientific_op]
        return [
            *families,
            self.add_concat,
            self.add_indexing,
            self.add_inexact_op,
            self.add_mutation,
            self.add_normalization,
        ]

    def add_lines(self, min_lines, max_lines):
        for _ in range(self.random.randint(min_lines, max_lines)):
            self.random.choice(self.list_families())(self.pick())

    def draw(self):
        self.add_lines(2, 16)
        return self.finish()

    def finish(self):
        defined_names = [name for name in self.values if name.startswith("v")]
        self.program.outputs += defined_names[-1:] + self.random.sample(
            defined_names, min(len(defined_names), self.random.randint(0, 3))
        )
        return self.program

    def pick(self):
        names = list(self.values)
        return self.random.choice(names[-3:] if self.random.random() < 0.6 else names)

    def pick_dimension(self, name):
        return self.random.randrange(max(self.values[name].dim(), 1))

    def pick_dimensions(self, name):
        rank = max(self.values[name].dim(), 1)
        return sorted(self.random.sample(range(rank), self.random.randint(1, min(rank, 3))))

    def get_scope(self):
        return NAMES | self.values | self.inexact_values

    def format_assignment(self, name, expression):
        return f"{name} = {expression}"

    def add(self, expression, is_exact=True):
        """Returns the name of the new value, or None if eager rejects it or it is too large."""
        name, scope = f"v{len(self.program.lines)}", self.get_scope()
        line = self.format_assignment(name, expression)
        try:
            exec(line, scope)
        except EAGER_ERRORS:
            return None
        value = scope[name]
        if value.numel() > MAX_ELEMENTS or value.dim() > 5:
            return None
        self.program.lines.append(line)
        if is_exact:
            self.values[name] = value
        else:
            self.inexact_values[name] = value
            self.program.outputs.append(name)
            self.program.inexact.add(name)
        return name

    def has_exact_sums(self, name):
        data = self.values[name].detach().double().nan_to_num(0, 0, 0)
        # Eager rounds the partial sums of some 16-bit reductions.
        limit = 2**4 if self.values[name].dtype in (torch.float16, torch.bfloat16) else 2**19
        return bool((data * 16 == (data * 16).round()).all() and data.abs().sum() < limit)

    def is_small_and_finite(self, name):
        value = self.values[name]
        return value.numel() < 5000 and value.dim() > 1 and bool(value.isfinite().all())

    def add_pointwise(self, a):
        b, c, k = self.pick(), self.pick(), self.random.choice((2, -3, 0.5, 1, 0))
        choices = [
            *(f"{a} {sign} {operand}" for sign in ("+", "-", "*") for operand in (b, b, k)),
            *(f"torch.where({a} {sign} {b}, {c}, {a})" for sign in ("<", ">=", "==")),
            *(f"{a}.{name}()" for name in ("abs", "neg", "relu", "floor", "clone", "contiguous")),
            f"torch.maximum({a}, {b})",
            f"torch.minimum({a}, {b})",
            f"{a}.clamp(-1, 2)",
            f"{a} @ torch.eye({a}.size(-1)).to({a})" if self.is_small_and_finite(a) else f"+{a}",
            f"({a} > 0) ^ ({b} != 1)",
            f"{a}.masked_fill({b} > 0, {k})",
            f"{a}.to({self.random.choice(FLOATS[4:6] if self.program.needs_grad else FLOATS)})",
            f"{a}.nan_to_num(0, 1, 2).clamp(0, 99).to({self.random.choice(DTYPES[8:])})",
            f"{a}.nan_to_num(0, 1, 2).clamp(-99, 99).long() {self.random.choice(('//', '%'))} -3",
        ]
        self.add(self.random.choice(choices))

    def add_view(self, a):
        random, d, d2 = self.random, self.pick_dimension(a), self.pick_dimension(a)
        start, step, k = random.randint(0, 3), random.choice((1, 1, 2, 3)), random.choice((2, 3, 4))
        sides = [random.randint(-1, 2) for _ in range(random.choice((2, 4)))]
        choices = [
            f"{a}.transpose({d}, {d2})",
            f"{a}[{':, ' * d}{start}:{random.choice(('', -1, 9))}:{step}]",
            f"{a}.select({d}, {random.choice((0, -1, 1))})",
            f"{a}.unsqueeze({d})",
            f"{a}.unsqueeze(0).expand({k}, *{a}.shape)",
            f"{a}.flatten({min(d, d2)}, {max(d, d2)})",
            f"{a}.unflatten({d}, {random.choice(((k, -1), (-1, k)))})",
            f"{a}.reshape({a}.shape[::-1])",
            f"{a}.chunk({k}, {d})[{random.choice((0, 1, -1))}]",
            f"{a}.flip({self.pick_dimensions(a)})",
            f"{a}.roll({random.choice((1, -2, 19))}, {d})",
            f"F.pad({a}, {sides}, value={random.choice((0, 1))})",
            f"F.pad({a}, (1, 2), mode={random.choice(('reflect', 'replicate', 'circular'))!r})",
            f"{a}.repeat_interleave({k}, {d})",
            f"{a}.repeat({[random.choice((1, 2)) for _ in self.values[a].shape]})",
            f"{a}.diagonal(0, {d}, {d2})",
            f"{a}.unfold({d}, {k}, {step})",
            f"{a}.tril({start - 1})",
            f"F.max_pool2d({a}, {k}, {step}, {start // 2})",
            f"F.interpolate({a}, scale_factor={random.choice((2, 1.5))})",
        ]
        self.add(random.choice(choices))

    def add_reduction(self, a):
        keep, d, ds = self.random.random() < 0.6, self.pick_dimension(a), self.pick_dimensions(a)
        choices = [f"{a}.{name}({ds}, {keep})" for name in ("amax", "amin", "any", "all")]
        choices += [f"{a}.{name}({d}, {keep})" for name in ("argmax", "argmin")]
        choices += [f"{a}.max({d}, {keep})[0]", f"{a}.argmax()"]
        if self.has_exact_sums(a):
            choices += [f"{a}.sum({ds}, {keep})"] * 6 + [f"{a}.cumsum({d})"] * 2
        self.add(self.random.choice(choices))

    def add_normalization(self, a):
        """Adds a reduction of `a` that is broadcast back and subtracted from each row."""
        name = "sum" if self.has_exact_sums(a) and self.random.random() < 0.5 else "amax"
        self.add(
            f"{self.random.choice((a, self.pick()))} - {a}.{name}({self.pick_dimensions(a)}, True)"
        )

    def add_concat(self, a):
        parts = [
            a,
            *(
                self.random.choice((a, self.pick(), f"{a} * 2"))
                for _ in range(self.random.randint(1, 4))
            ),
        ]
        d = self.pick_dimension(a)
        choices = [f"torch.{name}([{', '.join(parts)}], {d})" for name in ("cat", "cat", "stack")]
        choices += [f"torch.stack([{a}, -{a}], -1)", f"torch.cat({a}.chunk(3, {d})[::-1], {d})"]
        self.add(self.random.choice(choices))

    def add_indexing(self, a):
        d, b = self.pick_dimension(a), self.pick()
        indices = f"({b}.nan_to_num(0, 1, 2).clamp(-99, 99).long() % {a}.size({d}))"
        index_vector = f"{indices}.flatten()[:{self.random.choice((1, 5, 40))}]"
        choices = [
            f"{a}.gather({d}, {indices})",
            f"{a}.index_select({d}, {index_vector})",
            f"{a}[{':, ' * d}{index_vector} - 1]",
            f"{a}.index_fill({d}, {index_vector}, 2)",
        ]
        # Eager copies the strides of overlapping windows, and then writes through them.
        if "unfold" not in self.program.format_source():
            choices.append(f"{a}.slice_scatter({a}[{':, ' * d}1::2] * 2, {d}, 1, None, 2)")
        if self.has_exact_sums(a):
            # Eager has no gradient for a source that is larger than the index.
            choices.append(f"{a}.scatter_add({d}, {indices}, {a}.gather({d}, {indices}))")
            choices.append(
                f"{a}.index_add({d}, {index_vector}, {a}.index_select({d}, {index_vector}))"
            )
        if self.values[a].numel():
            self.add(self.random.choice(choices))

    def add_inexact_op(self, a):
        d, ds = self.pick_dimension(a), self.pick_dimensions(a)
        choices = [f"{a}.{name}()" for name in ("tanh", "sigmoid", "sin", "erf")]
        choices += [f"{a}.{name}({d})" for name in ("softmax", "log_softmax", "logsumexp")]
        choices += [f"{a}.mean({ds})", f"{a}.var({ds}, correction=0)"]
        choices += [
            f"F.interpolate({a}, scale_factor=1.3, mode='bilinear')"
        ] * self.is_small_and_finite(a)
        if self.values[a].dtype in (torch.float32, torch.float64) and self.values[a].numel():
            self.add(self.random.choice(choices), is_exact=False)

    def add_sort(self, a):
        random, d = self.random, self.pick_dimension(a)
        k, flag = random.choice((1, 2, 3, 7)), random.random() < 0.5
        ordered = f"{a}.sort(dim={d}, descending={flag}, stable=True)"
        choices = [f"{ordered}[0]", f"{ordered}[1]", f"{a}.median({d}, {flag})[{k % 2}]"]
        # Eager's choice among ties decides the gradient of these, and follows no rule.
        choices += [
            f"{a}.detach().topk({k}, {d}, {flag})[0]",
            f"{a}.detach().kthvalue({k}, {d}, {flag})[0]",
            f"{a}.detach().nanmedian({d}, {flag})[0]",
            f"{a}.detach().median()",
        ]
        # Eager's median takes a stride of 0 for 1, and reads past its row.
        value = self.values[a]
        if value.numel() and value.dtype is not torch.bool and 0 not in value.stride():
            self.add(random.choice(choices))

    def add_complex_op(self, a):
        b, d = self.pick(), self.pick_dimension(a)
        if not all(self.has_exact_sums(name) and self.values[name].numel() for name in (a, b)):
            return
        z, w = f"torch.complex({a}.float(), {b}.float())", f"({b}.float() * (1 - 2j))"
        exact = [
            f"({z} * {w}.conj()).imag",
            f"torch.view_as_real({z} - {w})",
            f"torch.view_as_real({z}.sum({d}))",
            f"torch.cat(({z}, {z}.flip({d})), {d}).real",
            f"torch.view_as_complex(torch.stack(({a}, -{a}), -1).double()).conj().imag * 1",
        ]
        inexact = [f"({z} + 9).abs()", f"torch.view_as_real(({z} / 9).exp() / ({w} + 0.1))"]
        is_exact = self.random.random() < 0.7 or not self.is_small_and_finite(a)
        is_exact |= not self.is_small_and_finite(b)
        self.add(self.random.choice(exact if is_exact else inexact), is_exact)

    def add_scientific_op(self, a):
        value, k = self.values[a], self.random.choice((1, 2, 3, 5))
        if value.dtype not in (torch.float32, torch.float64) or not self.is_small_and_finite(a):
            return
        clamped = f"{a}.clamp(-2, 2)"
        # With such a diagonal, the rows in any order are far from singular.
        square = f"({clamped}[..., :{k}, :{k}] + 12 * torch.eye({k}))"
        matrix, rows = f"{square}.flip(-2)", f"{clamped}.flatten(0, -2)"
        ids = f"({rows}.abs() * 4).long() % {rows}.size(0)"
        choices = [
            f"torch.linalg.solve({matrix}, {clamped}[..., :{k}, :])",
            f"torch.linalg.inv({matrix})",
            f"torch.linalg.det({matrix} / 12)",
            f"torch.linalg.cholesky({square} + {square}.mT)",
            f"{clamped}.logcumsumexp({self.pick_dimension(a)})",
            f"torch.cdist({clamped}[..., :20, :], {clamped}[..., :9, :] + 5, {1 + k % 2})",
            f"F.embedding_bag({ids}, {rows}, mode={self.random.choice(('sum', 'mean'))!r})",
        ]
        if value.numel():
            self.add(self.random.choice(choices), is_exact=False)

    def add_mutation(self, a):
        target, d = (
            self.random.choice((a, f"x{self.random.randrange(len(self.program.inputs))}")),
            self.pick_dimension(a),
        )
        tensor = self.values[target]
        if (
            self.program.needs_grad
            or 0 in tensor.stride()
            or "unfold" in self.program.format_source()
        ):
            return
        inner = f"{target}[{':, ' * d}"
        line = self.random.choice(
            [
                f"{target}.add_({self.pick()}.clone())",
                f"{target}.mul_(2)",
                f"{target}.copy_({target}.flip({d}))",
                f"{inner}1:] = {inner}:-1].clone()",
                f"{inner}0] = 1",
                f"{inner}[1, 0]] = {inner}:2] * 2",
            ]
        )
        try:
            exec(line, self.get_scope())
        except (RuntimeError, IndexError):
            return
        self.program.lines.append(line)
