import pytest
import torch


@pytest.fixture
def freed_memory():
    """Give a large test's memory back, since other test processes share the device."""
    yield
    torch.cuda.empty_cache()
