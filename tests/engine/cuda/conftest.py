import pytest
import torch

pytest.importorskip("triton")
from tests.support.interpreter import like_a_gpu


@pytest.fixture(autouse=True)
def interpreted():
    torch.manual_seed(0)
    with like_a_gpu():
        yield
