"""Random programs through export, save and load. Each test is named by its seed.

SPOTWELD_FUZZ_SAVED sets how many run, and SPOTWELD_FUZZ_SEED the first seed.
"""

import os
import random

import pytest
from fuzz_saved import check_case, draw_case

FIRST_SEED = int(os.environ.get("SPOTWELD_FUZZ_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("SPOTWELD_FUZZ_SAVED", "20")))


@pytest.mark.parametrize("seed", SEEDS)
def test_saved_program(seed, tmp_path):
    case = draw_case(random.Random(seed))
    try:
        export_error = check_case(case, tmp_path)
    except Exception as error:
        raise AssertionError(f"{error}\n{case}") from error
    if export_error:
        pytest.skip(f"torch.export refuses the example: {export_error}")
