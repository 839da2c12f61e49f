"""Loads CUDA kernels as Python functions."""

from __future__ import annotations

import functools
import math
from array import array
from collections.abc import Callable
from operator import add, itemgetter

from spotweld.binaries import GpuCode, Grid
from spotweld.runtime.cuda_driver import Context, get_context

# A kernel's arguments, after a zero for the slots that need none.
_Arguments = tuple[int, ...]
_GridLauncher = Callable[[_Arguments], None]


def load_cuda_kernels(device: str, code: GpuCode) -> list[Callable[..., int]]:
    loader = _Loader(get_context(device), code)
    return [loader.load_kernel(index) for index in range(len(code.variants[0].kernels))]


class _Loader:
    """Code for other sizes, and for unaligned views, is compiled when a call first needs it."""

    def __init__(self, context: Context, code: GpuCode):
        self._context, self._code = context, code
        self._get_ptx = functools.cache(code.get_ptx)

    def load_kernel(self, kernel_index: int) -> Callable[..., int]:
        variants = [variant.kernels[kernel_index] for variant in self._code.variants]
        (violation_index, fixed_violation), alignment = (
            variants[0].guard_violation,
            self._code.alignment,
        )
        # The zeros make each of these give a tuple, however few addresses there are.
        addresses = [itemgetter(0, 0, *variant.aligned) for variant in variants]
        get_launchers = functools.cache(
            functools.partial(self._create_grid_launchers, kernel_index)
        )
        get_launchers(0, True)

        def launch(*call_arguments: int) -> int:
            arguments = (0, *call_arguments)
            variant = 1 if arguments[violation_index] or fixed_violation else 0
            is_aligned = math.gcd(alignment, *addresses[variant](arguments)) == alignment
            for launch_grid in get_launchers(variant, is_aligned):
                launch_grid(arguments)
            return 0

        return launch

    def _create_grid_launchers(
        self, kernel_index: int, variant: int, is_aligned: bool
    ) -> list[_GridLauncher]:
        grids = self._code.variants[variant].kernels[kernel_index].grids
        return [
            self._create_grid_launcher(self._get_ptx(variant, is_aligned), grid) for grid in grids
        ]

    def _create_grid_launcher(self, ptx: str, grid: Grid) -> _GridLauncher:
        name, (blocks_argument, fixed_blocks), threads, shared_bytes, words = grid
        function, launch = self._context.load_function(ptx, name), self._context.launch
        indices, addends = zip((0, 0), *words, strict=True)
        pick = itemgetter(*indices)

        def launch_grid(arguments: _Arguments) -> None:
            # The driver refuses an empty grid.
            if blocks := arguments[blocks_argument] + fixed_blocks:
                words = array("q", map(add, pick(arguments), addends))
                launch(function, blocks, threads, shared_bytes, words)

        return launch_grid
