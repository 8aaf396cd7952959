"""The weights on which the formats are compared with their references."""

import pytest
import torch
from tensors import random_weight


def made_up_weight(rows, width, seed):
    """Columns of unequal size give it heavy tails, as trained weights have."""
    sizes = random_weight(width, dtype=torch.float32, scale=0.3, seed=seed + 10).exp()
    return (random_weight(rows, width, dtype=torch.float32, seed=seed) * sizes).bfloat16()


@pytest.fixture(params=["made up", pytest.param("real", marks=pytest.mark.integration)])
def weights(request):
    """A state dict of small matrices: made-up ones, or the first rows of real ones."""
    if request.param == "real":
        return {name: weight[:64] for name, weight in request.getfixturevalue("real_weights").items()}
    return {"narrow.weight": made_up_weight(64, 576, seed=0), "wide.weight": made_up_weight(64, 768, seed=1)}
