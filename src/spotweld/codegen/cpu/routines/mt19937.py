"""Generates random numbers with the Mersenne Twister MT19937, a vector of words at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable

from spotweld.codegen.cpu import vectors
from spotweld.codegen.cpu.routines.box_muller import compute_normal_pair
from spotweld.codegen.llvm import Function, Module, Register
from spotweld.codegen.math.arithmetic import fma

# The twister's state is one block of 32-bit words, from which it computes the next block.
_BLOCK = 624
# Byte offsets in an at::mt19937: one more than the number of unused words, the position of the
# first of them, and the block.
_LEFT, _NEXT, _STATE = 8, 16, 20
_MIDDLE, _MATRIX = 397, 0x9908B0DF
# The vector width divides a block, and is less than the distance at which the recurrence reads its
# own results.
_LANES = 16


# Converts the words that start at an address into a vector of samples.
_Convert = Callable[[Register], Register]


def generate_mt19937_module(kind: str, features: frozenset[str]) -> str:
    """Defines `draw(mutex, twister, results, count, first, second)`, which holds the mutex.

    `twister` points to an at::mt19937. The last two are the distribution's parameters, as doubles.
    """
    module = Module(features)
    code = Function(module, "draw", ("ptr", "ptr", "ptr", "i64", "double", "double"))
    mutex, twister, *arguments = code.parameters
    code.call("pthread_mutex_lock", [mutex], "i32")
    stream = _Stream(twister)
    KINDS[kind](stream, *arguments)
    stream.close()
    code.call("pthread_mutex_unlock", [mutex], "i32")
    code.finish()
    return str(module)


class _Stream:
    """A copy of the generator's state, with space for the next block."""

    def __init__(self, twister: Register):
        code = self._code = twister.code
        self._fields = [
            code.compute_address(twister, "i8", offset) for offset in (_LEFT, _NEXT, _STATE)
        ]
        self._words = code.allocate_stack("i32", 2 * _BLOCK + _LANES)
        _copy_block(self._words, self._fields[2])
        # The index of the next unused word, from 1 to _BLOCK.
        self.position = _BLOCK + 1 - code.load(self._fields[0], "i32").convert("sext", "i64")

    def close(self) -> None:
        (left, next_field, state), end = self._fields, self.position.convert("trunc", "i32")
        _copy_block(state, self._words)
        self._code.store(left, _BLOCK + 1 - end)
        self._code.store(next_field, end)

    def fill(self, results: Register, count: Register, element: str, convert: _Convert) -> None:
        """Writes `count` samples to `results`. A float takes one word, a double or a bool two."""
        code, words, words_per_sample = self._code, self._words, 1 if element == "float" else 2
        with code.emit_loop(0, count, _BLOCK // words_per_sample, [self.position]) as loop:
            (start,) = loop.carried
            length = (count - loop.counter).call_intrinsic("smin", _BLOCK // words_per_sample)
            _append_block(words)
            with code.emit_loop(0, length, _LANES // words_per_sample) as inner:
                samples = convert(
                    code.compute_address(words, "i32", start + words_per_sample * inner.counter)
                )
                address = code.compute_address(results, element, loop.counter + inner.counter)
                _store_first(address, samples, length - inner.counter)
            end = start + words_per_sample * length
            with code.emit_if(end > _BLOCK):
                _copy_block(words, code.compute_address(words, "i32", _BLOCK))
            loop.carried = [(end > _BLOCK).select(end - _BLOCK, end)]
        self.position = loop.carried[0]


def _copy_block(target: Register, source: Register) -> None:
    code = target.code
    with code.emit_loop(0, _BLOCK, _LANES) as loop:
        code.store(code.compute_address(target, "i32", loop.counter), _read(source, loop.counter))


def _read(words: Register, position: Register) -> Register:
    return words.code.load(words.code.compute_address(words, "i32", position), "i32", _LANES)


def _append_block(words: Register) -> None:
    code = words.code
    with code.emit_loop(0, _BLOCK, _LANES) as loop:
        first, second, middle = (_read(words, loop.counter + offset) for offset in (0, 1, _MIDDLE))
        joined = (first & 0x80000000) | (second & 0x7FFFFFFF)
        next_words = middle ^ joined.emit_binary("lshr", 1) ^ (-(second & 1) & _MATRIX)
        code.store(code.compute_address(words, "i32", loop.counter + _BLOCK), next_words)


def _apply_tempering(word: Register) -> Register:
    word ^= word.emit_binary("lshr", 11)
    word ^= (word << 7) & 0x9D2C5680
    word ^= (word << 15) & 0xEFC60000
    return word ^ word.emit_binary("lshr", 18)


def _store_first(address: Register, samples: Register, count: Register) -> None:
    code = address.code
    with code.emit_if(count >= samples.lanes):
        code.store(address, samples)
    with code.emit_if(count < samples.lanes, rare=True):
        vectors.store(address, samples, code.make_vector(range(samples.lanes), "i64") < count)


def _extract_random_bits(element: str, words: Register) -> Register:
    """Returns random significand bits for `element`. A pair's first word is its high half."""
    bits = _apply_tempering(words.code.load(words, "i32", _LANES))
    if element == "float":
        return bits & 0xFFFFFF
    pairs = bits.shuffle([lane ^ 1 for lane in range(_LANES)])
    wide = words.code.assign(f"bitcast {pairs} to <{_LANES // 2} x i64>", "i64", _LANES // 2)
    return wide & (1 << 53) - 1


def _sample_unit_interval(element: str, words: Register) -> Register:
    digits = 24 if element == "float" else 53
    return _extract_random_bits(element, words).convert("sitofp", element) * 2.0**-digits


def _sample_bernoulli(
    stream: _Stream, results: Register, count: Register, probability: Register, _: Register
) -> None:
    threshold = (probability * 2.0**53).call_intrinsic("ceil").convert("fptosi", "i64")

    def sample_outcomes(words: Register) -> Register:
        return (_extract_random_bits("double", words) < threshold).convert("zext", "i8")

    stream.fill(results, count, "i8", sample_outcomes)


def _sample_uniform(
    element: str, stream: _Stream, results: Register, count: Register, *bounds: Register
) -> None:
    low, high = (bound.convert("fptrunc", element) for bound in bounds)

    def sample_range(words: Register) -> Register:
        value = fma(_sample_unit_interval(element, words), high - low, low)
        return value.eq(high).select(low, value)

    stream.fill(results, count, element, sample_range)


def _sample_normal(stream: _Stream, results: Register, count: Register, *moments: Register) -> None:
    """Converts groups of 16 uniform samples to normal ones. A remainder resamples the last 16."""
    code, (mean, deviation) = (
        results.code,
        (moment.convert("fptrunc", "float") for moment in moments),
    )
    pass_count = 2 - (count & 15).eq(0).convert("zext", "i64")
    with code.emit_loop(0, pass_count, 1, [stream.position]) as passes:
        length, (stream.position,) = passes.counter.eq(0).select(count, 16), passes.carried
        start = code.compute_address(results, "float", count - length)
        stream.fill(start, length, "float", functools.partial(_sample_unit_interval, "float"))
        passes.carried = [stream.position]
        # The formula is one long dependency chain, so several groups are computed together.
        for first, stop, size in ((0, length & -64, 64), (length & -64, length & -16, 16)):
            with code.emit_loop(first, stop, size) as loop:
                address = code.compute_address(start, "float", loop.counter)
                standard = _apply_box_muller(code.load(address, "float", size))
                code.store(address, fma(standard, deviation, mean))
    (stream.position,) = passes.carried


def _apply_box_muller(uniform: Register) -> Register:
    halves = [[lane for lane in range(uniform.lanes) if lane & 8 == half] for half in (0, 8)]
    first, second = compute_normal_pair(*map(uniform.shuffle, halves))
    return first.shuffle([*map((halves[0] + halves[1]).index, range(uniform.lanes))], second)


KINDS: dict[str, Callable[..., None]] = {
    "bernoulli bool": _sample_bernoulli,
    "uniform float32": functools.partial(_sample_uniform, "float"),
    "uniform float64": functools.partial(_sample_uniform, "double"),
    "normal float32": _sample_normal,
}
