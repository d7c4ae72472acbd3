import pytest
import torch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def randn(device):
    """fp32 on a CPU and fp16 on a GPU."""
    dtype = torch.float32 if device == "cpu" else torch.float16
    return lambda *shape: torch.randn(shape).to(device, dtype)


@pytest.fixture
def ints(device):
    return lambda values: torch.tensor(values, dtype=torch.int32, device=device)
