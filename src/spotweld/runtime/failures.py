"""Converts the status words of a failed run-time check into an exception."""

from __future__ import annotations

import struct
from collections.abc import Sequence


def fail(failures: Sequence[tuple[type[Exception], str]], status: bytes) -> None:
    failure_id, index, size = struct.unpack("3q", status)
    kind, message = failures[failure_id - 1]
    unwrapped = index - size if index < 0 else index
    raise kind(message.format(index=index, unwrapped=unwrapped, size=size))
