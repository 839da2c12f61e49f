"""Gathers: vector loads whose lanes have irregular offsets."""

from __future__ import annotations

from spotweld.codegen.cpu import vectors
from spotweld.codegen.llvm import Register, get_bit_width

# The suffix of AVX-512's two-vector permute instruction, by element bits and lane count.
_PERMUTATIONS = {(16, 16): "hi.256", (32, 8): "d.256", (32, 16): "d.512", (64, 8): "q.512"}


def gather(base: Register, offsets: Register, element: str, mask: Register | None) -> Register:
    return vectors.load(
        base.code.compute_address(base, element, offsets), element, offsets.lanes, mask
    )


class PermutedGather:
    """A gather whose offsets usually span at most two vectors, as in resizing.

    If they do, it loads that contiguous range and permutes it, which is faster.
    """

    def __init__(self, offsets: Register, mask: Register | None):
        code, lanes = offsets.code, offsets.lanes
        self._offsets, self._mask = offsets, mask
        sentinel = 1 << get_bit_width(offsets.element) - 2
        self._lowest, highest = (
            code.call(
                f"llvm.vector.reduce.{name}.{offsets.mangled}",
                [mask.select(offsets, identity) if mask else offsets],
                offsets.element,
            )
            for name, identity in (("smin", sentinel), ("smax", -sentinel))
        )
        offset_range = highest - self._lowest
        self._is_close = offset_range.compare("ult", 2 * lanes)
        self._window_mask = code.make_vector(range(2 * lanes), "i8") <= offset_range.convert(
            "trunc", "i8"
        )
        self._indices = (offsets - self._lowest).convert("trunc", "i32")

    def load(self, base: Register, element: str, exists: Register | None) -> Register:
        """Loads the elements at the offsets from `base`, only if the scalar `exists` is true."""
        code, lanes, bits = base.code, self._offsets.lanes, get_bit_width(element)
        mask = self._mask & exists if self._mask and exists else self._mask or exists

        def load_and_permute() -> Register:
            start, word = code.compute_address(base, element, self._lowest), f"i{bits}"
            window = vectors.load(start, word, 2 * lanes, self._window_mask & (exists or 1))
            indices = self._indices.convert("zext" if bits > 32 else "trunc", word)
            low, high = (window.shuffle(range(half, half + lanes)) for half in (0, lanes))
            name = f"llvm.x86.avx512.vpermi2var.{_PERMUTATIONS[bits, lanes]}"
            return code.call(name, [low, indices, high], word, lanes).convert("bitcast", element)

        return code.emit_if_else_value(
            self._is_close, load_and_permute, lambda: gather(base, self._offsets, element, mask)
        )


def can_permute(offsets: Register, element: str) -> bool:
    has_instructions = {"avx512bw", "avx512vl"} <= offsets.code.module.features
    return has_instructions and (get_bit_width(element), offsets.lanes) in _PERMUTATIONS
