"""Checks of your own functions across devices and engines. Importing this registers the `dpcpp` device."""

from ._devices import check_devices
from ._gradients import check_gradients

__all__ = ["check_devices", "check_gradients"]
