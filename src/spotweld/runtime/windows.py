"""Checks who can write a file on Windows, where `st_mode` and `st_uid` carry no permissions."""

from __future__ import annotations

import ctypes
import importlib
import re
from ctypes import byref, c_void_p
from typing import Any

# The system, administrators, the built-in administrator, and whoever owns the file.
_TRUSTED = ("SY", "BA", "LA", "OW")
_READING_RIGHTS = 0xA01200A9
_OWNER_AND_ACCESS_LIST = 0x5
_PROCESS_TOKEN, _TOKEN_USER = c_void_p(-4), 1
_BUFFER_BYTES = 1 << 17


def is_private(descriptor: int) -> bool:
    """Returns whether only this user and administrators can write the open file `descriptor`."""
    return is_writable_only_by(_get_current_user(), _get_security_descriptor(descriptor))


def is_writable_only_by(user: str, security: str) -> bool:
    """Returns whether the SDDL string `security` lets only `user` and trusted accounts write.

    Returns False if it cannot be parsed.
    """
    parts = re.fullmatch(r"O:([-\w]+)D:(?:P|AI|AR)*((?:\([^()]*\))*)", security)
    if not parts or parts[1] not in (user, *_TRUSTED):
        return False
    entries = (entry.split(";") for entry in re.findall(r"\((.*?)\)", parts[2]))
    return all(
        kind == "D" or trustee in (user, *_TRUSTED) or _is_read_only(rights)
        for kind, _, rights, _, _, trustee, *_ in entries
    )


def _is_read_only(rights: str) -> bool:
    if rights.startswith("0x"):
        return not int(rights, 16) & ~_READING_RIGHTS
    return re.fullmatch("(FR|FX|GR|GX|RC)*", rights) is not None


def _get_security_descriptor(descriptor: int) -> str:
    handle = c_void_p(importlib.import_module("msvcrt").get_osfhandle(descriptor))
    security = _call_with_output_buffer("GetKernelObjectSecurity", handle, _OWNER_AND_ACCESS_LIST)
    name, text = "ConvertSecurityDescriptorToStringSecurityDescriptorW", ctypes.c_wchar_p()
    _call(name, security, 1, _OWNER_AND_ACCESS_LIST, byref(text), None)
    return _consume_string(text)


def _get_current_user() -> str:
    user, text = (
        _call_with_output_buffer("GetTokenInformation", _PROCESS_TOKEN, _TOKEN_USER),
        ctypes.c_wchar_p(),
    )
    _call("ConvertSidToStringSidW", c_void_p.from_buffer(user), byref(text))
    return _consume_string(text)


def _call_with_output_buffer(name: str, *arguments: Any) -> Any:
    buffer = ctypes.create_string_buffer(_BUFFER_BYTES)
    _call(name, *arguments, buffer, _BUFFER_BYTES, byref(ctypes.c_ulong()))
    return buffer


def _call(name: str, *arguments: Any) -> None:
    if not ctypes.CDLL("advapi32")[name](*arguments):
        raise OSError(f"{name} failed")


def _consume_string(text: ctypes.c_wchar_p) -> str:
    """Returns the value of `text`, which Windows allocated, and frees it."""
    value = text.value or ""
    ctypes.CDLL("kernel32").LocalFree(text)
    return value
