from pathlib import Path

import pytest

from warpsmith._native.errors import UnavailableError
from warpsmith.profile import ncu


@pytest.fixture
def real_ncu():
    try:
        return Path(ncu.find_ncu()).resolve()
    except UnavailableError:
        pytest.skip("needs Nsight Compute")
