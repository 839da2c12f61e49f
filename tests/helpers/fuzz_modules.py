"""Generates the module that a script calls: a program with state, random ops and checkpoints."""

import math
import re
from dataclasses import replace

import torch
from fuzz_products import ProductGenerator
from fuzz_programs import EAGER_ERRORS, Program
from fuzz_running import NAMES

SIZES = [1, 2, 3, 4, 5, 7, 8, 17, 33]
MAX_INPUT_ELEMENTS = 3000
# Eager generates the dropout mask itself below some size, so a few modules are larger.
LARGE_SHAPE = [130, 300]
HOLDERS = ["nn.Parameter({})"] * 6 + ["nn.Buffer({})", "{}", None, None]


def format_input(input_spec, seed):
    """Returns the source of the `tensor(...)` call that creates `input_spec` from `seed`."""
    arguments = [str(input_spec.shape), str(input_spec.dtype), f"seed={seed}"]
    arguments += [f"order={input_spec.order}"] * (input_spec.order != sorted(input_spec.order))
    arguments += [f"step={input_spec.step}"] * (input_spec.step > 1) + [
        f"start={input_spec.start}"
    ] * (input_spec.start > 0)
    return f"tensor({', '.join(arguments)})"


class ModuleGenerator(ProductGenerator):
    def __init__(self, random, product_share):
        super().__init__(random, dynamic=True)
        self.has_product = random.random() < product_share
        self.module, self.attributes = torch.nn.Module(), []
        # Outputs whose derivatives are infinite somewhere. They are left out of every loss.
        self.singular = set()

    def create_empty_program(self, dynamic):
        random = self.random
        shape = [random.choice(SIZES) for _ in range(random.choice((1, 2, 2, 2, 3, 3, 4)))]
        while math.prod(shape) > MAX_INPUT_ELEMENTS:
            shape.pop()
        shape = LARGE_SHAPE if random.random() < 0.04 else shape
        needs_grad = random.random() < 0.75
        # The later inputs lack the first dimension, so a call may change its size.
        shapes = [shape] + [shape[1:] for _ in range(random.randint(1, 2))]
        dtype = random.choice([torch.float32] * 8 + [torch.float64, torch.bfloat16])
        inputs = [
            replace(self.draw_input(input_shape, needs_grad), dtype=dtype) for input_shape in shapes
        ]
        return Program(inputs, needs_grad, is_dynamic=random.random() < 0.08)

    def draw_input(self, shape, needs_grad):
        return replace(super().draw_input(shape, needs_grad), is_special=False)

    def draw(self):
        self.add(f"x0 {self.random.choice('**+')} x1")
        self.add_lines(1, 3)
        if self.has_product:
            self.ensure_product()
        self.add_lines(0, 2)
        body = " ".join(self.program.lines)
        unread = [name for name in self.values if len(re.findall(rf"\b{name}\b", body)) == 1]
        unread = [name for name in unread if name[0] == "v" and self.random.random() < 0.8]
        self.program.outputs = list(dict.fromkeys(self.finish().outputs + unread))
        if not self.list_differentiable_outputs() and "v0" not in self.program.outputs:
            self.program.outputs.append("v0")
        self.holders = [None] + [self.random.choice(HOLDERS) for _ in self.program.inputs[1:]]
        return self

    def list_differentiable_outputs(self):
        values = self.values | self.inexact_values
        regular = [name for name in self.program.outputs if name not in self.singular]
        return [name for name in regular if values[name].requires_grad]

    def list_families(self):
        module_families = [self.add_buffer_update, self.add_random_op] * 3 + [
            self.add_layer,
            self.add_detached_output,
            self.add_singular_output,
        ] * 2
        common_families = [
            self.add_pointwise,
            self.add_view,
            self.add_reduction,
            self.add_inexact_op,
        ] * 2
        return [
            *module_families,
            *common_families,
            self.add_normalization,
            self.add_indexing,
            self.add_mutation,
            self.add_rare_op,
        ]

    def get_scope(self):
        return super().get_scope() | NAMES | {"self": self.module}

    def format_assignment(self, name, expression):
        """Some lines run under a checkpoint, or in another mode than the rest."""
        chance = self.random.random()
        # A checkpoint runs its function again, in eager too, so that must not read changing state.
        if chance < 0.07 and not re.search(r"self\.(?!training)", expression):
            operands = ", ".join(dict.fromkeys(re.findall(r"\b[xv]\d+\b", expression)))
            function = f"lambda {operands}: {expression}"
            return f"{name} = checkpoint({function}, {operands}, use_reentrant=False)"
        modes = ["torch.autocast('cpu')", "torch.autocast('cpu', enabled=False)", "torch.no_grad()"]
        line = f"{name} = {expression}"
        return f"with {self.random.choice(modes)}:\n    {line}" if chance > 0.96 else line

    def add_attribute(self, prefix, expression):
        name = f"self.{prefix}{len(self.attributes)}"
        self.attributes.append(f"{name} = {expression}")
        exec(self.attributes[-1], self.get_scope())
        return name

    def add_statement(self, line):
        try:
            exec(line, self.get_scope())
        except EAGER_ERRORS:
            return
        self.program.lines.append(line)

    def add_buffer_update(self, a):
        """Adds a buffer that is read and updated, like a running statistic or a counter."""
        random, value = self.random, self.values[a]
        if value.dim() < 2 or not value.is_floating_point() or not value.numel():
            return
        initializer = f"tensor([{value.size(-1)}], {value.dtype}, seed={random.randrange(100)})"
        buffer = self.add_attribute("buffer", f"nn.Buffer({initializer})")
        new_value = f"{a}.detach().flatten(0, -2).amax(0).clamp(-2, 2)"
        reads = [
            f"{a} * ({buffer} + 1)",
            f"{a} * {buffer}.clone() * {a}",
            f"({a} - {buffer}).relu()",
            f"({a} + {buffer}).square()",
            f"torch.where({buffer} > 0, {a}, {a} * 2)",
            f"{a} * {buffer}[({a}.detach().long() % {value.size(-1)})]",
            f"{a} * {buffer}.flip(0)",
        ]
        updates = [
            f"{buffer}.add_(1)",
            f"{buffer}.neg_()",
            f"{buffer}.mul_(0.5).add_({new_value})",
            f"{buffer}.copy_({new_value})",
            f"{buffer}[0] += 1",
            f"{buffer}.data.sub_({new_value})",
            f"{buffer} = {buffer} - {new_value}",
            f"{buffer}.data = {buffer} + 1",
            f"if self.training:\n    {buffer}.lerp_({new_value}, 0.5)",
        ]
        for action in random.choice(
            ("read update", "read update", "update read", "read update read")
        ).split():
            if action == "update":
                self.add_statement(random.choice(updates))
            elif random.random() < 0.2:
                self.add_epilogue(self.add(f"{a} / ({buffer}.abs() + 1).sqrt()", is_exact=False))
            elif name := self.add(random.choice(reads)):
                self.program.outputs.append(name)

    def add_random_op(self, a):
        choices = [f"F.dropout({a}, {p}, self.training)" for p in (0.5, 0.5, 0.75, 0.1)]
        choices += [
            f"F.dropout({a} * {self.pick()}, 0.5).square()",
            f"F.dropout1d({a}, 0.5, self.training)",
            f"{a} * (torch.rand_like({a}) < 0.5)",
            f"{a} * torch.randint(3, {a}.shape)",
            f"{a} * torch.randn({a}.shape[-1:])",
            f"{a} * torch.empty_like({a}).bernoulli_(0.5)",
            f"{a} + torch.empty_like({a}).uniform_()",
            f"{a}[torch.randperm({a}.size(0))]",
        ]
        self.add(self.random.choice(choices))

    def add_layer(self, a):
        value = self.values[a]
        if value.dim() < 2 or not value.is_floating_point() or not value.numel():
            return
        channels, last, rank = value.size(1), value.size(-1), max(value.dim() - 2, 1)
        choices = [f"BatchNorm{rank}d({channels}", f"BatchNorm{rank}d({channels}, momentum=None"]
        choices += [f"LayerNorm({last}", f"RMSNorm({last}", f"GroupNorm(1, {channels}"]
        choices += [f"Linear({last}, 5"] * (last < 600)
        if value.dim() > 2:
            choices.append(f"InstanceNorm{rank}d({channels}, track_running_stats=True")
        layer = self.add_attribute(
            "layer", f"nn.{self.random.choice(choices)}, dtype={value.dtype})"
        )
        self.add_epilogue(self.add(f"{layer}({a})", is_exact=False))

    def add_detached_output(self, a):
        a = self.random.choice((a, "x0", "x1"))
        choices = [f"{a}.detach()"] * 3 + [f"{a}.data", f"{a}.detach()[..., :1]", a]
        choices += [f"{a} + ({a}.floor() - {a}).detach()", f"{a}.detach() * {self.pick()}"]
        if name := self.add(self.random.choice(choices)):
            self.program.outputs.append(name)

    def add_singular_output(self, a):
        """Adds an output whose derivative would turn a gradient of zeros into NaN."""
        forms = [f"{a}.relu().sqrt()", f"{a}.abs().log()", f"{self.pick()} / {a}.floor()"]
        self.singular.add(self.add(self.random.choice(forms), is_exact=False))

    def add_rare_op(self, a):
        if self.random.random() < 0.4:
            self.add_statement("torch._dynamo.graph_break()")
        elif self.random.random() < 0.3:
            self.add_statement("torch.rand(3)")  # Unused, but it advances the RNG state.
        else:
            forms = [f"({a} * 2).relu_()", f"{a}.clone().add_({self.pick()})"]
            forms += [f"{a} * torch.full({a}.shape[-1:], 0.5)", f"({a} > 0) * 1.5"]
            self.add(self.random.choice(forms))

    def get_arguments(self):
        """Returns the inputs that are not attributes of the module, by name."""
        inputs = zip(self.program.inputs, self.holders, strict=True)
        return {f"x{n}": input_spec for n, (input_spec, holder) in enumerate(inputs) if not holder}

    def format_source(self):
        attributes, reads = [], []
        for index, (input_spec, holder) in enumerate(
            zip(self.program.inputs, self.holders, strict=True)
        ):
            if holder:
                is_trained = self.program.needs_grad and input_spec.dtype.is_floating_point
                holder = holder if is_trained else holder.replace("Parameter", "Buffer")
                attributes.append(
                    f"self.x{index} = {holder.format(format_input(input_spec, index))}"
                )
                reads.append(f"x{index} = self.x{index}")
        outputs = [f"    {name!r}: {name}," for name in self.program.outputs]
        forward = [*reads, *self.program.lines, "return {", *outputs, "}"]
        methods = [
            format_block(
                "def __init__(self):", ["super().__init__()", *attributes, *self.attributes]
            ),
            "",
            format_block(f"def forward(self, {', '.join(self.get_arguments())}):", forward),
        ]
        return format_block("class Model(nn.Module):", methods)


def format_block(head, statements):
    lines = "\n".join(statements).split("\n")
    return "\n".join([head, *(f"    {line}".rstrip() for line in lines)])
