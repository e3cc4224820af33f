import os
import signal

import pytest
from support import DEVICES

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before any test imports ONNX Runtime, or starts a process that does


def pytest_configure(config):
    # A job in the background starts with SIGINT ignored, and the tests of Ctrl-C would wait for it in vain.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The code that tests compile stays out of the user's own cache.
    if cache := getattr(config, "cache", None):
        os.environ.setdefault("PIR_CACHE_DIR", str(cache.mkdir("compiled")))


@pytest.fixture(params=DEVICES)
def device(request):
    """Each device that this machine has."""
    return request.param


@pytest.fixture(params=[0, 1, 2], ids=["O0", "O1", "O2"])
def level(request):
    return request.param
