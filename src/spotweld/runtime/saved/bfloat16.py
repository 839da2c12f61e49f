"""Arrays of bfloat16, which NumPy lacks, as their bits in int16."""

from __future__ import annotations

from typing import Any

import numpy

from spotweld.runtime.saved.signature import Array

_QUIET_NAN = 0x7FC0
# The NumPy functions that write into their first argument, with the parameter that they read.
_WRITING_FUNCTIONS: dict[Any, tuple[int, str]] = {
    numpy.copyto: (1, "src"),
    numpy.place: (2, "vals"),
    numpy.putmask: (2, "values"),
}


def decode_bfloat16(bits: Array) -> Array:
    """Returns the values as float32."""
    return numpy.left_shift(bits, 16, numpy.empty(bits.shape, "int32"), dtype="int32").view("f4")


def encode_bfloat16(values: Any) -> Array:
    """Rounds floats to nearest even. 16-bit integers are bits already, and others are ambiguous."""
    array = numpy.asarray(values)
    if array.dtype.name == "bfloat16":
        return array.view("int16")
    if array.dtype.kind == "f":
        singles = array.astype("float32")
        words = singles.view("uint32").astype("int64")
        rounded = (words + 0x7FFF + (words >> 16 & 1)) >> 16
        return numpy.where(numpy.isnan(singles), _QUIET_NAN, rounded).astype("int16")
    if array.dtype.name in ("int16", "uint16") or (array.dtype.kind in "iub" and not array.any()):
        return array.astype("int16", copy=False)
    raise TypeError(f"a bfloat16 buffer takes floats, or bits as int16, not {array.dtype}")


class BFloat16Bits(numpy.ndarray[Any, Any]):
    """An int16 array that encodes the floats written to it, where a plain one would truncate."""

    def _encode(self, values: Any) -> Any:
        # A view or a copy with another dtype keeps this class.
        return encode_bfloat16(values) if self.dtype == numpy.int16 else values

    def __setitem__(self, key: Any, values: Any) -> None:
        super().__setitem__(key, self._encode(values))

    def fill(self, value: Any) -> None:
        super().fill(self._encode(value))

    def put(self, indices: Any, values: Any, mode: Any = "raise") -> None:
        super().put(indices, self._encode(values), mode)

    @property
    def flat(self) -> Any:
        """A read-only iterator, since writes through an iterator cannot be encoded."""
        return numpy.broadcast_to(self, self.shape).flat

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _WRITING_FUNCTIONS and args and isinstance(args[0], BFloat16Bits):
            index, name = _WRITING_FUNCTIONS[function]
            if name in kwargs:
                kwargs = kwargs | {name: args[0]._encode(kwargs[name])}
            else:
                args = (*args[:index], args[0]._encode(args[index]), *args[index + 1 :])
        return super().__array_function__(function, types, args, kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        outputs = inputs[:1] if method == "at" else kwargs.get("out", ())
        if any(isinstance(out, BFloat16Bits) and out.dtype == numpy.int16 for out in outputs):
            raise TypeError(
                f"cannot apply {ufunc.__name__} in place to the bits of a bfloat16 buffer. "
                "Assign floats to it instead."
            )
        if "out" in kwargs:
            kwargs["out"] = tuple(map(_to_base_class, outputs))
        return getattr(ufunc, method)(*map(_to_base_class, inputs), **kwargs)


def _to_base_class(operand: Any) -> Any:
    return numpy.asarray(operand) if isinstance(operand, BFloat16Bits) else operand
