import os

import pytest
from support import DEVICES

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before any test imports ONNX Runtime, or starts a process that does


def pytest_configure(config):
    """Keeps the code that tests compile out of the user's own cache."""
    if cache := getattr(config, "cache", None):
        os.environ.setdefault("PIR_CACHE_DIR", str(cache.mkdir("compiled")))


@pytest.fixture(params=DEVICES)
def device(request):
    """Each device that this machine has."""
    return request.param


@pytest.fixture(params=[0, 1, 2], ids=["O0", "O1", "O2"])
def level(request):
    return request.param
