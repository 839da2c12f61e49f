"""The script fuzzer: a random module is called several times, with state changed in between.

A script is Python source. It defines `script(compile, see)`, which fuzz_running.py runs twice.
"""

import random
import re
from dataclasses import replace

import torch
from fuzz_modules import ModuleGenerator, format_block, format_input
from fuzz_running import can_run_in_eager, compile_with_spotweld, find_differences
from fuzzing import PRODUCT_SHARE

HEADER = "from fuzz_running import *"
AUTOCASTS = ["torch.autocast('cpu')"] * 3 + ["torch.autocast('cpu', torch.float16)"]
SEE = "see(outputs=outputs, args=args, model=model)"
SEE_GRADIENTS = "see(gradients=take_gradients(args, model), model=model)"
# Changes that Dynamo does not recompile for.
UPDATES = [
    "for each in model.parameters():\n    each.data.neg_()",
    "for each in model.parameters():\n    each.data = each.data + 0.25",
    "with torch.no_grad():\n    for each in model.parameters():\n        each.sub_(0.5)",
    "for each in model.buffers():\n    each.add_(1)",
    "for each in model.buffers():\n    each.data = each.data * 2",
    "torch.manual_seed(7)",
]
SETTINGS = [
    "model.train(not model.training)",
    "model.train(not model.training)",
    "model.requires_grad_(False)",
    "torch.set_default_dtype(torch.float64)",
    "torch.set_autocast_dtype('cpu', torch.float16)",
    "torch.set_grad_enabled(False)",
]
# Clears Dynamo's compiled code, as in a new process, so that the disk cache is used.
RESTART = "torch.compiler.reset()"


class ScriptGenerator:
    """Compiling takes most of the time, so a script changes what Dynamo guards on only once."""

    def __init__(self, seed, product_share):
        self.random = random.Random(seed)
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            self.module = ModuleGenerator(self.random, product_share).draw()
        self.program, self.inputs = self.module.program, self.module.get_arguments()
        self.modes = self.draw_modes()

    def draw(self):
        """Returns the source of a script, without the steps that eager rejects."""
        random = self.random
        steps = [self.draw_call()]
        if random.random() < 0.7:
            steps += [random.choice(UPDATES), self.draw_arguments(), self.draw_call()]
        if random.random() < 0.55:
            steps += [*self.draw_change(), self.draw_call()]
        start = self.draw_arguments()
        if not can_run_in_eager(self.format_source([start, *steps])):
            candidate_steps, steps = steps, []
            for step in candidate_steps:
                steps += [step] * can_run_in_eager(self.format_source([start, *steps, step]))
        return self.format_source([start, *steps])

    def format_source(self, steps):
        options = ", dynamic=True" * self.program.is_dynamic
        start = ["model = Model()", f"function = compile(model{options})"]
        script = format_block("def script(compile, see):", [*start, *steps])
        return f"{HEADER}\n\n\n{self.module.format_source()}\n\n\n{script}\n"

    def draw_modes(self):
        """Returns the context managers of the forward pass and of the backward pass."""
        autocast = self.random.choice(AUTOCASTS)
        modes = [("", "")] * 8 + [
            (autocast, ""),
            (autocast, ""),
            (autocast, autocast),
            ("", autocast),
        ]
        modes += [("torch.no_grad()", ""), ("torch.inference_mode()", "")]
        return self.random.choice([*modes, ("memory_budget(0)", "")])

    def draw_change(self):
        """Returns the steps of one change that causes a recompile or a load from the disk cache."""
        random, kind = self.random, self.random.choice(("modes", "setting", "inputs", "nothing"))
        steps = [RESTART] * (kind == "nothing" or random.random() < 0.3)
        if kind == "modes":
            self.modes = self.draw_modes()
        elif kind == "setting":
            steps.append(random.choice(SETTINGS))
        elif kind == "inputs":
            first = self.inputs["x0"]
            resized = replace(first, shape=[random.choice((1, 2, 6, 19)), *first.shape[1:]])
            reordered = replace(first, order=first.order[::-1], step=random.choice((1, 2)))
            self.inputs["x0"] = random.choice((resized, resized, reordered))
            steps.append(self.draw_arguments())
        return steps

    def draw_arguments(self):
        expressions = [
            format_input(input_spec, self.random.randrange(100))
            + ".requires_grad_()" * (self.program.needs_grad and input_spec.dtype.is_floating_point)
            for input_spec in self.inputs.values()
        ]
        return f"args = [{', '.join(expressions)}]"

    def draw_call(self):
        kinds = [self.emit_backward] * 6 + [self.emit_two_backwards, self.emit_two_forwards] * 2
        kinds += [self.emit_second_derivative, self.emit_batched_gradients] * 2 + [
            self.emit_tangents,
            self.emit_transform,
        ]
        is_recorded = not re.search("no_grad|inference", self.modes[0])
        has_gradient = is_recorded and self.module.list_differentiable_outputs()
        return "\n".join(self.random.choice(kinds)() if has_gradient else self.emit_forward())

    def draw_loss(self, outputs="outputs"):
        """Returns source that sums a subset of `outputs`, so the others get no gradient."""
        names = self.module.list_differentiable_outputs()
        if len(names) > 1 and self.random.random() < 0.5:
            names = self.random.sample(names, self.random.randint(1, len(names) - 1))
        return f"total({outputs}, {' '.join(names)!r})"

    def wrap_in_forward_mode(self, *lines):
        return [format_block(f"with {self.modes[0]}:", lines)] if self.modes[0] else [*lines]

    def wrap_in_backward_mode(self, *lines):
        return [format_block(f"with {self.modes[1]}:", lines)] if self.modes[1] else [*lines]

    def emit_forward(self):
        return [*self.wrap_in_forward_mode("outputs = function(*args)"), SEE]

    def emit_backward(self):
        return [
            *self.emit_forward(),
            *self.wrap_in_backward_mode(f"{self.draw_loss()}.backward()"),
            SEE_GRADIENTS,
        ]

    def emit_two_backwards(self):
        passes = f"{self.draw_loss()}.backward(retain_graph=True)", f"{self.draw_loss()}.backward()"
        return [*self.emit_forward(), *self.wrap_in_backward_mode(*passes), SEE_GRADIENTS]

    def emit_two_forwards(self):
        """The second call changes the module's state before the first call's backward pass."""
        backward = self.wrap_in_backward_mode(
            f"({self.draw_loss('earlier')} + {self.draw_loss()}).backward()"
        )
        second = [self.draw_arguments(), *self.emit_forward()]
        return [*self.emit_forward(), "earlier = outputs", *second, *backward, SEE_GRADIENTS]

    def emit_second_derivative(self):
        loss = self.draw_loss() + self.random.choice(("", ".square()"))
        loss += self.random.choice(("", " + total(args[0] ** 3)"))
        first = (
            f"slopes = grad({loss}, leaves(args, model), create_graph=True, materialize_grads=True)"
        )
        # With the sum of the leaves, each has a gradient even if its derivative is a constant.
        second = "(total(slopes) + total(leaves(args, model))).backward()"
        passes = self.wrap_in_backward_mode(first, "see(gradients=slopes)", second)
        return [*self.emit_forward(), *passes, SEE_GRADIENTS]

    def emit_batched_gradients(self):
        settings = "torch.tensor([1.0, -2.0, 0.5]), is_grads_batched=True, allow_unused=True"
        line = f"see(gradients=grad({self.draw_loss()}, leaves(args, model), {settings}))"
        return [*self.emit_forward(), *self.wrap_in_backward_mode(line)]

    def emit_tangents(self):
        call = "outputs = function(forward_ad.make_dual(args[0], weights(args[0])), *args[1:])"
        see = f"see(tangents=forward_ad.unpack_dual({self.draw_loss()}).tangent)"
        return [
            format_block("with forward_ad.dual_level():", [*self.wrap_in_forward_mode(call), see])
        ]

    def emit_transform(self):
        """Returns lines that apply a torch.func transform to the compiled module."""
        if ".data" in self.program.format_source():
            return self.emit_backward()  # Eager can crash on assigning to it inside a transform.
        loss = f"lambda x: {self.draw_loss('function(x, *args[1:])')}"
        forms = [
            f"see(gradients=torch.func.grad({loss})(args[0]))",
            f"see(tangents=torch.func.jvp({loss}, (args[0],), (weights(args[0]),))[1])",
            f"see(gradients=torch.vmap(torch.func.grad({loss}))(torch.stack([args[0], -args[0]])))",
        ]
        return self.wrap_in_forward_mode(self.random.choice(forms))


def draw_script(seed, product_share=PRODUCT_SHARE):
    return ScriptGenerator(seed, product_share).draw()


def _get_indentation(line):
    return len(line) - len(line.lstrip())


def _remove_statement(lines, index):
    """Yields `lines` without the statement at `index`, and with a `with` there unwrapped."""
    end = index + 1
    while end < len(lines) and _get_indentation(lines[end]) > _get_indentation(lines[index]):
        end += 1
    if _get_indentation(lines[index]) and not re.match(r"\s*(def |return |super|})", lines[index]):
        yield lines[:index] + lines[end:]
    if lines[index].lstrip().startswith("with "):
        yield lines[:index] + [line[4:] for line in lines[index + 1 : end]] + lines[end:]


def shrink(source, kind, compile=compile_with_spotweld):
    """Removes each line of `source` that the difference `kind` does not need, the last first."""
    lines = source.split("\n")
    for index in reversed(range(len(lines))):
        for candidate_lines in _remove_statement(lines, index):
            if can_run_in_eager(shorter := "\n".join(candidate_lines)) and kind in find_differences(
                shorter, compile
            ):
                lines = candidate_lines
                break
    return "\n".join(lines)


def check_script(seed, shrunk_kinds):
    """Returns the script as a report if it differs from eager, and otherwise None.

    Shrinking takes many compiles, so only the first script with each kind of difference is shrunk.
    """
    source = draw_script(seed)
    if descriptions := find_differences(source):
        kind = next(
            (candidate for candidate in descriptions if candidate not in shrunk_kinds), None
        )
        if kind:
            shrunk_kinds.add(kind)
            source = shrink(source, kind)
            descriptions = find_differences(source) or descriptions
        comments = "\n".join([f"Script {seed} differs from eager.", *descriptions.values()])
        return f"{source}\n\n{re.sub('(?m)^', '# ', comments)}\n"
    return None
