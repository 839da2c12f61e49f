"""Builds a program's steps from its kernels and fallback calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from spotweld.codegen.target import CompiledKernel
from spotweld.graph.analysis import (
    find_overwritten_nodes,
    find_users,
    get_output_nodes,
    get_strides,
)
from spotweld.graph.dtypes import opaque
from spotweld.graph.nodes import Bind, Call, Graph, Input, Materialize, Node, View
from spotweld.index.expr import Indices, multiply_indices
from spotweld.index.shapes import compute_span
from spotweld.kernel.terms import Buffer
from spotweld.program.arena import plan_arena
from spotweld.program.liveness import Liveness, get_byte_size, get_update_base
from spotweld.program.runs import find_runs
from spotweld.program.steps import (
    Alias,
    Allocate,
    CheckOverlap,
    Evaluate,
    Free,
    Launch,
    Location,
    Receive,
    Return,
    Step,
    Tensor,
)


def build_steps(
    graph: Graph,
    actions: Sequence[Node | CompiledKernel],
    reuse: Mapping[Buffer, Buffer],
    frees_inputs: bool,
) -> list[Step]:
    """Returns the steps that run `actions`. `reuse` maps a buffer to the one that it overwrites."""
    # The symbols of the inputs come first, wherever the graph binds them.
    binds = [action for action in actions if isinstance(action, Node) and _is_input_bind(action)]
    body = [
        action for action in actions if not (isinstance(action, Node) and _is_input_bind(action))
    ]
    liveness = Liveness(graph, body, reuse)
    builder = _StepBuilder(graph, liveness)
    for node in binds:
        builder.add_host_step(node)
    builder.check_overlap()
    runs = {times[0]: times for times in find_runs(body, liveness, frees_inputs)}
    for time, action in enumerate(body):
        if time in runs:
            members = body[time : runs[time][-1] + 1]
            builder.launch(
                [member for member in members if not isinstance(member, Node)], runs[time]
            )
        elif isinstance(action, Node):
            builder.add_host_step(action)
    results = [
        builder.make(output) if isinstance(output, Node) else output for output in graph.outputs
    ]
    return _insert_frees([*builder.steps, Return(results)])


def _is_input_bind(node: Node) -> bool:
    return isinstance(node.op, Bind) and isinstance(node.operands[0].op, Input)


def _insert_frees(steps: list[Step]) -> list[Step]:
    """Inserts a Free after each tensor's last use in `steps`, unless the Return comes next."""
    last_uses = {tensor: index for index, step in enumerate(steps) for tensor in step.tensors}
    frees: dict[int, list[Tensor]] = {}
    for tensor, index in last_uses.items():
        if index < len(steps) - 2:
            frees.setdefault(index, []).append(tensor)
    return [
        emitted
        for index, step in enumerate(steps)
        for emitted in ([step, Free(frees[index])] if index in frees else [step])
    ]


class _StepBuilder:
    """Creates a tensor object only when Python needs it. Kernels address a view via its owner."""

    def __init__(self, graph: Graph, liveness: Liveness):
        self._graph, self._liveness, self._users = graph, liveness, find_users(graph)
        self._returned = set(map(get_update_base, get_output_nodes(graph)))
        self._defined: set[Tensor] = set(graph.inputs)
        self.steps: list[Step] = [Receive(graph.inputs)]

    def check_overlap(self) -> None:
        mutated, inputs = find_overwritten_nodes(self._graph), self._graph.inputs
        tensors = [node for node in inputs if node.dtype is not opaque and self._users[node]]
        written = [node for node in tensors if node in mutated]
        if written and len(tensors) > 1:
            tensors = written + [node for node in tensors if node not in mutated]
            self.steps.append(
                CheckOverlap(tensors, tuple(map(get_byte_size, tensors)), len(written))
            )

    def add_host_step(self, node: Node) -> None:
        if isinstance(node.op, View) and node in self._liveness.visible:
            self.make(node)
        elif isinstance(node.op, Call | Bind):
            operands = list(map(self.make, node.operands))
            is_viewed = any(isinstance(user.op, View) for user in self._users[node])
            conforms = is_viewed or node in self._liveness.addressed
            self.steps.append(Evaluate(node, operands, conforms))
            self._defined.add(node)

    def launch(self, kernels: list[CompiledKernel], times: list[int]) -> None:
        liveness, device, is_native = self._liveness, kernels[0].device, bool(kernels[0].phases)
        buffers = (buffer for kernel in kernels for buffer in kernel.buffers)
        locations = {buffer: liveness.get_location(buffer.tensor or buffer) for buffer in buffers}
        new_owners = dict.fromkeys(
            owner for owner, _ in locations.values() if owner not in self._defined
        )
        is_inner = {
            owner: liveness.is_private(owner) and liveness.last[owner] <= times[-1]
            for owner in new_owners
        }
        results = [self.make(owner, device) for owner in new_owners if not is_inner[owner]]
        intermediates = [owner for owner in new_owners if is_inner[owner]]
        arena, arena_locations = plan_arena(intermediates, results, liveness, times[0])
        for buffer, (owner, offset) in locations.items():
            if owner in arena_locations:
                locations[buffer] = Location(
                    arena_locations[owner].base, arena_locations[owner].offset + offset
                )
        has_arena = any(location.base is arena for location in arena_locations.values())
        if has_arena and not is_native:
            self.make(arena, device)
        self.steps.append(Launch(kernels, locations, arena if has_arena and is_native else None))

    def make(self, tensor: Tensor, device: str = "") -> Tensor:
        """Adds the steps that create `tensor`, unless it exists. `device` is for a Buffer."""
        tensor = get_update_base(tensor) if isinstance(tensor, Node) else tensor
        if tensor not in self._defined:
            self.steps.append(self._build_tensor_step(tensor, device))
            self._defined.add(tensor)
        return tensor

    def _build_tensor_step(self, tensor: Tensor, device: str) -> Step:
        if isinstance(tensor, Buffer):
            return Allocate(tensor, (tensor.count,), (1,), device)
        if isinstance(tensor.op, View):
            base = self.make(tensor.operands[0])
            layout = (
                None
                if self._find_layout_node(tensor.operands[0]) is tensor
                else _get_layout(tensor)
            )
            return Alias(tensor, base, layout, tensor.op.offset, tensor in self._returned)
        owner, layout = (
            self._liveness.get_location(tensor).base,
            _get_layout(self._find_layout_node(tensor)),
        )
        if owner is tensor:
            return Allocate(tensor, *layout, tensor.device)
        return Alias(tensor, self.make(owner, tensor.device), layout)

    def _find_layout_node(self, node: Node) -> Node:
        """Returns the only user of `node` if that is a view of all of it, and otherwise `node`.

        The tensor is then created directly in the layout of that view.
        """
        users = self._users[node]
        if isinstance(node.op, Materialize) and len(users) == 1 and node not in self._returned:
            view = users[0]
            if isinstance(view.op, View) and view.op.offset == 0:
                spans = {compute_span(*_get_layout(tensor)) for tensor in (node, view)}
                if len(spans) == 1 and multiply_indices(view.shape) == multiply_indices(node.shape):
                    return view
        return node


def _get_layout(node: Node) -> tuple[Indices, Indices]:
    return node.shape, get_strides(node)
