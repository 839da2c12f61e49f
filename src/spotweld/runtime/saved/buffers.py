"""The arrays that a saved program modifies, and keeps from call to call."""

from __future__ import annotations

import bisect
import operator
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import numpy

from spotweld.runtime.saved.bfloat16 import BFloat16Bits, decode_bfloat16, encode_bfloat16
from spotweld.runtime.saved.signature import Arguments, Array, Tree, get_storage_type


class Binding(NamedTuple):
    """The buffers as a call takes them. It keeps them alive, even if they are then replaced."""

    arrays: list[Array]
    addresses: list[int]
    ranges: list[tuple[int, int, str]]  # The end, start and name of each nonempty one, sorted.

    def require_disjoint(self, arguments: Arguments, addresses: Sequence[int]) -> None:
        """Raises if a buffer overlaps one of `arguments.arrays`, which are at `addresses`."""
        for name, array, address in zip(arguments.names, arguments.arrays, addresses, strict=True):
            index = bisect.bisect_left(self.ranges, (address + 1,))
            if array.size and index < len(self.ranges):
                _, start, buffer = self.ranges[index]
                if start < address + array.nbytes:
                    raise ValueError(f"the buffer {buffer} is modified, so must not overlap {name}")


class Buffers(dict[str, Array]):
    """The arrays by name. Assigning to an item replaces it with a copy, in the saved layout."""

    def __init__(self, descriptions: Sequence[Tree], data: Array):
        super().__init__()
        self._descriptions = {description["name"]: description for description in descriptions}
        super().update({name: self._create_initial(name, data) for name in self._descriptions})
        self._binding = _create_binding(dict(self))

    def bind(self) -> Binding:
        if any(map(operator.is_not, self._binding.arrays, self.values())):
            self._binding = _create_binding(dict(self))
        return self._binding

    def _create_zeros(self, name: str) -> Array:
        description = self._descriptions[name]
        shape, order, dtype = description["shape"], description["order"], description["dtype"]
        array = numpy.zeros([shape[axis] for axis in order], get_storage_type(dtype))
        array = array.transpose(numpy.argsort(order))
        return array.view(BFloat16Bits) if dtype == "bfloat16" else array

    def _create_initial(self, name: str, data: Array) -> Array:
        array, description = self._create_zeros(name), self._descriptions[name]
        if (offset := description["offset"]) is not None:
            dense = array.transpose(description["order"]).reshape(-1)
            dense.view(numpy.uint8)[:] = data[offset : offset + array.nbytes]
        return array

    def _create_copy(self, name: str, value: Any) -> Array:
        if name not in self._descriptions:
            raise KeyError(f"{name!r} is not one of the buffers {list(self)}")
        if value is self[name]:
            return self[name]
        array, source = self._create_zeros(name), _to_array(value)
        if source.shape != array.shape:
            raise ValueError(f"the buffer {name} has shape {array.shape}, not {source.shape}")
        if isinstance(array, BFloat16Bits):
            source = encode_bfloat16(source)
        elif not numpy.can_cast(source.dtype, array.dtype, "same_kind"):
            raise TypeError(f"the buffer {name} has dtype {array.dtype}, not {source.dtype}")
        array[...] = source
        return array

    def update(self, values: Any = (), /, **named_values: Any) -> None:
        """Copies `values` and `named_values` into buffers. If any is invalid, no buffer changes."""
        items: Iterable[tuple[str, Any]] = dict(values, **named_values).items()
        super().update({name: self._create_copy(name, value) for name, value in items})

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def __ior__(self, values: Any) -> Self:  # type: ignore[override, misc]
        self.update(values)
        return self

    def setdefault(self, name: str, value: Any = None, /) -> Array:
        return self._create_copy(name, self.get(name))

    def _refuse_removal(self, *_: Any) -> NoReturn:
        raise TypeError(f"the buffers {list(self)} can be assigned, but not removed")

    __delitem__ = pop = popitem = clear = _refuse_removal

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain dict, which belongs to no program."""
        return dict, (dict(self),)


def _create_binding(arrays: dict[str, Array]) -> Binding:
    addresses = [array.ctypes.data for array in arrays.values()]
    ranges = [
        (address + array.nbytes, address, name)
        for address, (name, array) in zip(addresses, arrays.items(), strict=True)
        if array.size
    ]
    return Binding([*arrays.values()], addresses, sorted(ranges))


def _to_array(value: Any) -> Array:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    elif isinstance(value, BFloat16Bits) and value.dtype == numpy.int16:
        return decode_bfloat16(numpy.asarray(value))
    return numpy.asarray(value)
