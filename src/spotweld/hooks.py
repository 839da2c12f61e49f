"""Callbacks from the frontend into `report/`, which it cannot import without a cycle.

The package's `__init__` supplies these, whichever way the compiler is entered.
"""

from collections.abc import Callable
from typing import Any

# Takes a graph that failed. Returns a sentence that offers a script to reproduce the failure.
offer_repro: Callable[..., str]
# Takes a program's `run`, its graph and the importer. Returns `run` with a check before each call.
verified: Callable[..., Any]
