"""Products that run as dot products."""

import pytest
import torch
from agreement import check
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

MASKS = {
    "prefix": lambda b, h, q, k: k < 2,
    "suffix": lambda b, h, q, k: k >= 2,
    "window": lambda b, h, q, k: k >= q - 30,
}


@pytest.mark.parametrize("name", MASKS)
def test_masked_attention_over_a_few_keys(name):
    mask = create_block_mask(MASKS[name], None, None, 200, 5, "cpu")
    q, k, v = torch.randn(2, 4, 200, 256), torch.randn(2, 4, 5, 256), torch.randn(2, 4, 5, 2)
    with torch.no_grad():
        check(lambda q, k, v: flex_attention(q, k, v, None, mask), q, k, v)
