"""Records compilations and their kernels for tests to inspect."""

import contextlib

from spotweld import pipeline
from spotweld.kernel.regions import Kernel


@contextlib.contextmanager
def record_compilations():
    recorded = []
    token = pipeline.observer.set(lambda compilation, program: recorded.append(compilation))
    try:
        yield recorded
    finally:
        pipeline.observer.reset(token)


def list_kernels(recorded):
    kernels = [
        step for compilation in recorded for step in compilation.steps if isinstance(step, Kernel)
    ]
    return kernels + [
        kernel for compilation in recorded for kernel in list_kernels(compilation.nested)
    ]
