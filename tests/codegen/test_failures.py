"""The errors that a kernel raises when a runtime check fails."""

import pytest
import torch
from agreement import check

INDEXING = {
    "rows": lambda x, i: x[i],
    "columns": lambda x, i: x[:, i],
    "second of two": lambda x, i: x[torch.zeros_like(i), i],
    "gather": lambda x, i: x.gather(1, i[None]),
    "scatter": lambda x, i: x.scatter(0, i[:, None], 1.0),
    "index_fill": lambda x, i: x.index_fill(1, i, 1.0),
}


def capture_error(function, *args):
    with pytest.raises((IndexError, RuntimeError)) as caught:
        function(*args)
    return caught.type, str(caught.value)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", INDEXING)
def test_the_first_bad_index_is_named_as_eager_names_it(name, dynamic):
    function, x, good = INDEXING[name], torch.randn(5, 6), torch.arange(43) % 5
    compiled = check(function, x, good, dynamic=dynamic)
    for position, bad in ((0, 7), (13, -9), (41, 2**62), (20, -(2**63))):
        index = good.clone()
        index[position], index[42] = bad, 99
        assert capture_error(compiled, x, index) == capture_error(function, x, index)


def test_threads_that_fail_together_report_one_whole_failure():
    def index_both(small, large, near, far):
        return small[near], large[far]

    tables, good = (torch.randn(5), torch.randn(9)), torch.zeros(400_000, dtype=torch.int64)
    compiled = check(index_both, *tables, good, good.clone())
    near, far = good.clone(), good.clone()
    near[100], far[-100] = 7, 11
    possible = {
        capture_error(index_both, *tables, *indices) for indices in ((near, good), (good, far))
    }
    assert {capture_error(compiled, *tables, near, far) for _ in range(20)} <= possible
