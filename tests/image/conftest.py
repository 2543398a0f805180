import numpy as np
import pytest
from sklearn.datasets import load_sample_image


@pytest.fixture(params=["photograph", "noise"])
def picture(request):
    """uint8 RGB, 427 by 640."""
    if request.param == "noise":
        return np.random.default_rng(0).integers(256, size=(427, 640, 3), dtype=np.uint8)
    return load_sample_image("china.jpg").copy()
