"""The CPU device."""

from __future__ import annotations

from pir.executor.device import Device


class CpuDevice(Device):
    pass
