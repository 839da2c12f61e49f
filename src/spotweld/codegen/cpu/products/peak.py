"""A loop of only multiply-adds, whose throughput is the upper bound for a matmul."""

from __future__ import annotations

from spotweld.codegen.llvm import Function, Module

# Enough independent sums to hide the latency of each multiply-add.
CHAINS = 12


def generate_peak_module(element: str, lanes: int) -> str:
    """Defines `void spin(memory, steps)`, which reads and writes CHAINS vectors of that memory."""
    code = Function(Module(), "spin", ("ptr", "i64"))
    memory, steps = code.parameters
    addresses = [code.compute_address(memory, element, index * lanes) for index in range(CHAINS)]
    sums = [code.load(address, element, lanes) for address in addresses]
    with code.emit_loop(0, steps, 1, sums) as loop:
        loop.carried = [sums[0].call_intrinsic("fma", sums[1], total) for total in loop.carried]
    for address, total in zip(addresses, loop.carried, strict=True):
        code.store(address, total)
    code.finish()
    return str(code.module)
