"""Generates programs around matmuls, attention and convolutions.

A product whose sums are exact in any order must match eager's to the bit, and any op may follow it.
The others, and attention, are followed only by continuous ops.
"""

import math
import re
from dataclasses import replace

import torch
from fuzz_programs import EAGER_ERRORS, FLOATS, NAMES, ProgramGenerator
from fuzz_rounding import compute_max_difference

# Tiny, and on both sides of the edges of vectors and register tiles.
SIZES = [1, 1, 2, 3, 4, 5, 7, 8, 15, 16, 17, 32, 33, 48, 70]
LONG_SIZES = [97, 130, 259, 520]
# The maximum element count of a value that becomes an operand.
MAX_OPERAND_ELEMENTS = 12_000
EQUATIONS = ["mk,nk->mn", "km,kn->nm", "bmk,bnk->bmn", "mbk,kbn->bnm", "bmk,bk->bm", "mbk,bkn->mn"]


class ProductGenerator(ProgramGenerator):
    def draw(self):
        self.add_lines(0, 4)
        self.ensure_product()
        self.add_lines(0, 5)
        return self.finish()

    def list_families(self):
        return [*super().list_families(), self.draw_product]

    def ensure_product(self):
        """Adds a product, and makes sure that an output depends on it."""
        while not (name := self.draw_product(self.pick())):
            pass
        if name in self.values:
            for _ in range(self.random.randint(0, 3)):
                count = len(self.values)
                self.random.choice((self.add_pointwise, self.add_view, self.add_normalization))(
                    name
                )
                name = list(self.values)[-1] if len(self.values) > count else name
            self.program.outputs.append(name)

    def draw_product(self, a):
        """Returns the name of the result, or None if eager rejects the generated op."""
        kinds = [self.add_matmul] * 4 + [
            self.add_named_product,
            self.add_convolution,
            self.add_attention,
        ] * 2
        dtype = self.values[a].dtype
        if dtype not in FLOATS or self.random.random() < 0.15:
            dtype = self.random.choice(FLOATS)
        return self.random.choice(kinds)(a, dtype)

    # Operands

    def pick_size(self, may_be_long=False):
        is_long = may_be_long and self.random.random() < 0.12
        return self.random.choice(LONG_SIZES if is_long else SIZES)

    def add_input(self, shape, dtype, fixed=(), order=None, may_be_special=False):
        """Adds an input to the program."""
        input_spec, index = (
            self.draw_input(shape, self.program.needs_grad),
            len(self.program.inputs),
        )
        if order is None:
            order = list(range(len(shape)))
            if self.random.random() < 0.3:
                self.random.shuffle(order)
        step = input_spec.step if self.random.random() < 0.4 else 1
        input_spec = replace(
            input_spec, shape=list(shape), dtype=dtype, order=order, step=step, fixed=tuple(fixed)
        )
        input_spec.is_special &= may_be_special and self.random.random() < 0.3
        self.program.inputs.append(input_spec)
        needs_grad = self.program.needs_grad and dtype.is_floating_point
        self.values[f"x{index}"] = input_spec.make(index).detach().requires_grad_(needs_grad)
        return f"x{index}"

    def add_operand(self, shape, dtype, **layout):
        """Adds an operand with `shape` and `dtype`: an input, view, cast or pointwise op."""

        def add_input(shape=shape, dtype=dtype):
            return self.add_input(shape, dtype, **layout)

        if self.random.random() < 0.55 or not dtype.is_floating_point:
            return add_input()
        *leading, last = shape
        prologues = [
            lambda: f"{add_input(dtype=self.random.choice(FLOATS))}.to({dtype})",
            lambda: f"{add_input(dtype=torch.int8)}.to({dtype}) * {add_input([*leading, 1])}",
            lambda: (
                f"{add_input()}.{self.random.choice(('relu()', 'neg()', 'mul(0.5)', 'flip(-1)'))}"
            ),
            lambda: f"{add_input()} + {add_input([*leading, 1])}",
            lambda: f"{add_input([*leading, last + 3])}[..., 1:-2]",
            lambda: f"{add_input([*leading, 1])}.expand({list(shape)})",
            lambda: f"F.pad({add_input([*leading, max(last - 1, 1)])}, ({min(last - 1, 1)}, 0))",
            lambda: f"{add_input()}[{self.add_input(shape[:1], torch.int64)} % {shape[0]}]",
            lambda: f"torch.cat({add_input()}.chunk(2, -1)[::-1], -1)",
        ]
        return self.add(self.random.choice(prologues)()) or add_input()

    def reuse_operand(self, a, dtype, ranks):
        """Returns the value `a` cast to `dtype`, or None if a new input should replace it."""
        value = self.values[a]
        fits = value.dim() in ranks and value.numel() <= MAX_OPERAND_ELEMENTS
        if not fits or self.random.random() < 0.3:
            return None
        return a if value.dtype == dtype else self.add(f"{a}.to({dtype})")

    def is_always_finite(self, name):
        """A dynamic program is also called on other inputs, whose special values lie elsewhere."""
        may_change = self.program.is_dynamic and any(
            input_spec.is_special for input_spec in self.program.inputs
        )
        return not may_change and bool(self.values[name].isfinite().all())

    # Results

    def add_product(self, expression):
        operands = {
            name: self.values[name].detach() for name in re.findall(r"\b[xv]\d+\b", expression)
        }
        try:
            is_exact = _has_exact_sums(expression, operands)
        except EAGER_ERRORS:
            return None
        name = self.add(expression, is_exact)
        return name if is_exact else self.add_epilogue(name)

    def add_epilogue(self, name):
        """Adds up to three ops after the inexact value `name`."""
        for _ in range(self.random.randint(0, 3) if name else 0):
            value = self.inexact_values[name]
            choices = [f"{name}.tanh()", f"F.gelu({name})", f"F.silu({name}) * {name}"]
            choices += [f"{name} + {self.pick()}", f"{name}.to({self.random.choice(FLOATS)})"]
            choices += [f"{name}.softmax(-1)", f"{name}.mean(-1)", f"{name}[..., -1, :]"]
            choices += [f"{name}.transpose(-3, -2).flatten(-2)", f"{name}.chunk(2, -1)[-1]"]
            if value.dim() and value.size(-1) < 600 and self.random.random() < 0.2:
                choices = [
                    f"{name} @ {self.add_input([value.size(-1), self.pick_size()], value.dtype)}"
                ]
            if following := self.add(self.random.choice(choices), is_exact=False):
                if self.random.random() < 0.8:
                    self.program.outputs.remove(name)
                name = following
        return name

    # The kinds of product

    def add_matmul(self, a, dtype):
        """Adds `@` or linear: alone, as siblings that share an operand, or in a chain."""
        random = self.random
        batch = random.choice(([], [], [], [3], [2, 1], [17]))
        shape = [*batch, self.pick_size(not batch), self.pick_size(not batch)]
        a = self.reuse_operand(a, dtype, range(1, 5)) or self.add_operand(
            shape, dtype, may_be_special=True
        )
        name = self.multiply_by_weight(a)
        if name in self.values and random.random() < 0.4:
            if random.random() < 0.5:
                self.program.outputs.append(name)
                return self.multiply_by_weight(a)
            hidden = self.add(f"{name}.{random.choice(('relu()', 'clamp(-1, 2)', 'floor()'))}")
            return self.multiply_by_weight(hidden) if hidden and self.values[hidden].dim() else name
        return name

    def multiply_by_weight(self, a):
        value = self.values[a]
        k, n = value.size(-1), self.pick_size(value.numel() < 3000)
        n = min(n, 17) if k > 600 else n

        def add_weight(*shape):
            return (
                self.add_operand(shape, value.dtype, may_be_special=True)
                if k
                else self.add_input(shape, value.dtype)
            )

        forms = [
            lambda: f"{a} @ {add_weight(k, n)}",
            lambda: f"{a} @ {add_weight(*value.shape[:-2][-1:], k, min(n, 33))}",
            lambda: f"{a} @ {add_weight(k)}",
            lambda: f"F.linear({a}, {add_weight(n, k)})",
            lambda: f"F.linear({a}, {add_weight(n, k)}, {add_weight(n)})",
            lambda: (
                f"{a} @ {a}.mT"
                if value.dim() > 1 and value.size(-2) < 200
                else f"{a} @ {add_weight(k, n)}"
            ),
        ]
        expression = self.random.choice(forms)()
        if self.random.random() < 0.2:
            # A sine fills every bit of its result, so a product that drops some is noticed.
            return self.add_epilogue(
                self.add(expression.replace(a, f"{a}.sin()", 1), is_exact=False)
            )
        return self.add_product(expression)

    def add_named_product(self, a, dtype):
        random = self.random
        b, m, k, n = (
            random.choice((1, 2, 5, 19)),
            self.pick_size(),
            self.pick_size(True),
            self.pick_size(),
        )
        scales = random.choice(("", "", ", beta=0.5, alpha=2", ", beta=0", ", alpha=0.5"))
        equation, sizes = random.choice(EQUATIONS), {"b": b, "m": m, "k": k, "n": n}
        left, right = (
            [sizes[label] for label in labels] for labels in equation.split("->")[0].split(",")
        )
        start, shapes, end, dtype = random.choice(
            [
                (
                    "torch.addmm(",
                    [random.choice(([n], [m, n], [m, 1])), [m, k], [k, n]],
                    scales,
                    dtype,
                ),
                ("torch.bmm(", [[b, m, k], [b, k, n]], "", dtype),
                (
                    "torch.baddbmm(",
                    [[b, random.choice((1, m)), n], [b, m, k], [b, k, n]],
                    scales,
                    dtype,
                ),
                ("torch.mv(", [[m, k], [k]], "", dtype),
                ("torch.addmv(", [[m], [m, k], [k]], scales, dtype),
                (f"torch.einsum({equation!r}, ", [left, right], "", dtype),
                ("torch._int_mm(", [[m, k], [k, n]], "", torch.int8),
                (
                    "torch.mm(",
                    [[m, k], [k, n]],
                    "",
                    random.choice((dtype, torch.int32, torch.int64)),
                ),
            ]
        )
        # With VNNI, eager's _int_mm writes nothing if a dimension of size 1 has an unusual stride.
        is_misread = start == "torch._int_mm(" and 1 in (m, k, n)
        copy = ".clone(memory_format=torch.contiguous_format)" if is_misread else ""
        operands = ", ".join(self.add_operand(shape, dtype) + copy for shape in shapes)
        return self.add_product(f"{start}{operands}{end})")

    def add_convolution(self, a, dtype):
        random, is_wide = self.random, False  # Wide ones are for Winograd's method.
        if not (image := self.reuse_operand(a, dtype, (3, 4, 5))) or not self.values[image].numel():
            rank = random.choice((1, 2, 2, 2, 3))
            sides = [min(self.pick_size(), (70, 33, 7)[rank - 1]) + 1 for _ in range(rank)]
            shape = [
                random.choice((1, 1, 2, 3)),
                min(self.pick_size(), 33 if rank < 3 else 5),
                *sides,
            ]
            if is_wide := rank == 2 and random.random() < 0.25:
                shape[1:] = random.choice((32, 35)), *(min(side, 13) + 3 for side in sides)
            order = random.choice((None, None, [0, *range(2, rank + 2), 1]))
            image = self.add_operand(shape, dtype, fixed=(0, 1), order=order)
        _, channels, *sides = self.values[image].shape
        groups = random.choice([1, 1, 1, channels, *(n for n in (2, 3, 4) if channels % n == 0)])
        outputs = groups * random.choice((1, 1, 2, 5)) if groups > 1 else self.pick_size()
        taps = [random.choice((1, 2, 3, 3, 5 if len(sides) < 3 else 1)) for _ in sides]
        if is_wide:
            groups, outputs, taps = 1, random.choice((32, 37)), [3, 3]
        shape = [outputs, channels // groups, *taps]
        if is_transposed := not is_wide and random.random() < 0.2:
            shape[:2] = channels, outputs // groups
        if math.prod(shape) > 4 * MAX_OPERAND_ELEMENTS or not self.is_always_finite(image):
            return None
        order = random.choice((None, None, [0, *range(2, len(shape)), 1]))
        operands = [image, self.add_operand(shape, dtype, fixed=range(len(shape)), order=order)]
        if random.random() < 0.25:
            operands[0] = f"F.pad({image}, {[random.randint(0, 2) for _ in sides * 2]})"
        if random.random() < 0.6:
            operands.append(self.add_input([outputs], dtype, fixed=[0]))
        settings = {
            "stride": [random.choice((1, 1, 1, 2, 3)) for _ in sides],
            "padding": [random.randint(0, tap_count // 2 + 1) for tap_count in taps],
            "dilation": [random.choice((1, 1, 1, 2)) for _ in sides],
            "groups": groups,
        }
        if is_wide:
            settings |= {"stride": 1, "dilation": 1}
        if is_transposed:
            settings["stride"] = [
                random.choice((1, 2, tap_count, tap_count + 1)) for tap_count in taps
            ]
            settings["output_padding"] = list(map(random.randrange, settings["stride"]))
        elif random.random() < 0.1:
            settings |= {"stride": 1, "padding": "same"}
        operands += [f"{name}={value!r}" for name, value in settings.items()]
        name = "conv_transpose" if is_transposed else "conv"
        return self.add_product(f"F.{name}{len(sides)}d({', '.join(operands)})")

    def add_attention(self, a, dtype):
        random = self.random
        query = self.reuse_operand(a, dtype, (3, 4))
        if not (query and self.is_always_finite(query) and self.is_valid_query(query)):
            shape = [
                random.choice((1, 2)),
                random.choice((1, 2, 4, 6)),
                self.pick_size(),
                self.pick_size(),
            ]
            order = random.choice((None, [0, 2, 1, 3]))
            query = self.add_operand(shape, dtype, fixed=(0, 1), order=order)
        *batch, heads, queries, width = self.values[query].shape
        group = random.choice([1, 1, heads, *(n for n in (2, 3) if heads % n == 0)])
        keys = random.choice((queries, self.pick_size(True)))
        fixed, leading = range(len(batch) + 1), [*batch, heads // group, keys]
        key = self.add_operand([*leading, width], dtype, fixed=fixed)
        value = self.add_operand(
            [*leading, random.choice((width, width, self.pick_size()))], dtype, fixed=fixed
        )
        masking, mask = random.choice(("", "causal", "causal", "boolean", "additive")), None
        if masking in ("boolean", "additive"):
            shape = random.choice(([queries, keys], [*batch, 1, 1, keys], [heads, queries, keys]))
            mask = self.add_input(shape, dtype, fixed=range(len(shape) - 2))
            mask += " > -1" * (masking == "boolean")
        if random.random() < 0.35:
            return self.add_epilogue(
                self.add_manual_attention(query, key, value, group, masking, mask)
            )
        operands = [query, key, value, *[mask] * bool(mask)]
        operands += ["is_causal=True"] * (masking == "causal") + ["enable_gqa=True"] * (group > 1)
        operands += random.choice(([], [], ["scale=0.25"]))
        return self.add_epilogue(
            self.add(f"F.scaled_dot_product_attention({', '.join(operands)})", False)
        )

    def is_valid_query(self, name):
        value = self.values[name].detach()
        return value.numel() and max(value.shape) <= 130 and value.abs().max() <= 8

    def add_manual_attention(self, query, key, value, group, masking, mask):
        if group > 1:
            key, value = (f"{name}.repeat_interleave({group}, -3)" for name in (key, value))
        scale = self.random.choice((" * 0.25", f" / {query}.size(-1) ** 0.5"))
        scores = f"{query} @ {key}.mT{scale}"
        if masking == "causal":
            mask = f"torch.ones({query}.size(-2), {key}.size(-2), dtype=torch.bool).tril()"
        if masking == "additive":
            scores += f" + {mask}"
        elif masking:
            # A row of nothing but -inf would give NaN, and only a causal mask is sure to have none.
            lowest = "-torch.inf" if masking == "causal" else "-1e4"
            scores = f"({scores}).masked_fill(~({mask}), {lowest})"
        softmax = self.random.choice(("softmax(-1)", f"float().softmax(-1).to({query}.dtype)"))
        return self.add(f"({scores}).{softmax} @ {value}", is_exact=False)


def _has_exact_sums(expression, operands):
    """Returns whether `expression` sums exactly in float32, and eager rounds its result once."""

    def evaluate(change):
        return eval(
            expression, NAMES | {name: change(operand) for name, operand in operands.items()}
        )

    def compute_magnitude(tensor):
        return tensor.double().nan_to_num(0, 0, 0).abs()

    result = evaluate(lambda tensor: tensor)
    if not result.is_floating_point():
        return True
    # Terms are then multiples of 2^-8, or of 2^-9 once halved, which leaves 15 bits for a sum.
    is_coarse = all(
        (compute_magnitude(operand) * 16).frac().eq(0).all() for operand in operands.values()
    )
    is_small = bool((evaluate(compute_magnitude) < 2**15).all())
    return (
        is_coarse
        and is_small
        and compute_max_difference(result, evaluate(torch.Tensor.double).to(result.dtype)) == 0
    )
