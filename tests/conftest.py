import os

import pytest
from support import Gpu, Simulator, has_hopper

os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_modifyitems(items):
    if not has_hopper():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU and a CUDA build of torch"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    """Torch makes its tensors there."""
    import torch

    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


@pytest.fixture(params=[Simulator(), pytest.param(Gpu(), marks=pytest.mark.gpu)], ids=["simulator", "gpu"])
def device(request):
    return request.param
