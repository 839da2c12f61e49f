"""What dropping the NaN check from max gains, with the data in the nearer and farther caches."""

import functools
from unittest import mock

import torch
import torch.nn.functional as F

import spotweld
from benchmarks.timing import time_interleaved, use_empty_caches
from spotweld import pipeline
from spotweld.passes.promote_nan_checks import promote_nan_checks

PASSES_WITHOUT_PROMOTION = tuple(
    graph_pass for graph_pass in pipeline.PASSES if graph_pass is not promote_nan_checks
)


def run(options):
    for rows in (32, 512):
        x, targets = torch.randn(rows, 1024), torch.randint(1024, (rows,))
        cases = {
            "softmax": lambda x: x.softmax(1),
            "log-softmax": lambda x: x.log_softmax(1),
            "cross entropy": functools.partial(F.cross_entropy, target=targets),
        }
        for name, function in cases.items():
            with (
                use_empty_caches(),
                mock.patch.object(pipeline, "PASSES", PASSES_WITHOUT_PROMOTION),
            ):
                checked = spotweld.trace(function, x)
            before, after = time_interleaved([checked, spotweld.trace(function, x)], [x], seconds=1)
            print(
                f"{name:14} {rows:4} rows: {before * 1e6:6.1f} us to {after * 1e6:6.1f} us,",
                f"{before / after:.2f}x",
            )
