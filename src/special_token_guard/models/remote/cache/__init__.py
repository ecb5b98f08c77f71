"""The model cache of the proxy, the middleware and SDK clients. Start at `machine.py`."""

from .machine import ModelCache
from .reader import Caller, Rules
from .states import ModelState, Resolution, ServerState

__all__ = ["Caller", "ModelCache", "ModelState", "Resolution", "Rules", "ServerState"]
