"""Turns the words that a call returns into numbers, and into arrays that own their memory."""

from __future__ import annotations

import builtins
import struct
import sys
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy

from spotweld.runtime.saved.bfloat16 import decode_bfloat16
from spotweld.runtime.saved.host.library import HostLibrary
from spotweld.runtime.saved.signature import Array, Tree, get_storage_type


def count_result_words(leaves: Iterable[Tree]) -> int:
    return sum(2 + len(leaf.get("shape", ())) for leaf in leaves)


def read_results(
    leaves: Iterable[Tree], words: Iterator[int], host: HostLibrary, as_tensors: bool
) -> Iterator[Any]:
    """Yields a result for each of `leaves`, decoded from `words`.

    An array is encoded as its block, its address and its sizes, and a scalar as its value twice.
    Each block moves to a separate context, which frees it after the last array that uses it.
    """
    owners: dict[int, Any] = {}
    for leaf in leaves:
        block, address = next(words), next(words)
        if leaf["kind"] == "number":
            yield _read_number(block, getattr(builtins, leaf["type"]))
            continue
        if block and block not in owners:
            owners[block] = host.create_context()
            host.transfer(owners[block], block)
        interface = {
            "version": 3,
            "shape": tuple([next(words) for _ in leaf["shape"]]),
            "typestr": get_storage_type(leaf["dtype"]).str,
            "data": (address, False),
        }
        base = SimpleNamespace(__array_interface__=interface, owner=owners.get(block))
        # Without a block, the memory is a weight's or an argument's.
        array = numpy.asarray(base) if block else numpy.array(base)
        yield _convert_array(array, leaf["dtype"], as_tensors)


def _read_number(word: int, kind: type) -> Any:
    return struct.unpack("d", struct.pack("q", word))[0] if kind is float else kind(word)


def _convert_array(array: Array, dtype: str, as_tensor: bool) -> Any:
    if as_tensor:
        torch = sys.modules["torch"]
        return torch.from_numpy(array).view(getattr(torch, dtype))
    return decode_bfloat16(array) if dtype == "bfloat16" else array
