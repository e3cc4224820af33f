import pytest
from support import DEVICES


@pytest.fixture(params=DEVICES)
def device(request):
    """Each device that this machine has."""
    return request.param


@pytest.fixture(params=[0, 1, 2], ids=["O0", "O1", "O2"])
def level(request):
    return request.param
