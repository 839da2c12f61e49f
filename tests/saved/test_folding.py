"""Constant folding, when a program is saved."""

import pytest
import torch
from saving import Model, save_and_load
from torch.testing import assert_close


@pytest.mark.parametrize(
    "solve",
    [torch.linalg.inv, torch.cholesky_inverse, lambda x: torch.cholesky_solve(x + 1, x)],
    ids=["inv", "cholesky_inverse", "cholesky_solve"],
)
def test_linear_algebra_on_a_large_constant_needs_no_library(tmp_path, solve):
    model = Model(lambda model, x, y: x + solve(torch.eye(20) * 2))
    args = torch.randn(20, 20), None
    assert_close(save_and_load(tmp_path, model, args)(*args), model(*args))


@pytest.mark.parametrize("is_only_multiplied", [True, False])
def test_a_matrix_that_is_only_multiplied_by_is_stored_transposed(tmp_path, is_only_multiplied):
    weight = torch.randn(30, 20)
    model = Model(lambda m, x, y: x @ m.w + (0 if is_only_multiplied else m.w[y]), w=weight)
    args = torch.randn(3, 30), torch.tensor([4, 0, 29])
    assert_close(save_and_load(tmp_path, model, args)(*args), model(*args))
    stored = (weight.T if is_only_multiplied else weight).contiguous().numpy().tobytes()
    assert stored in (tmp_path / "model.spotweld").read_bytes()
