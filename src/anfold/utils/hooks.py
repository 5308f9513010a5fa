"""What registering a hook on a module makes. A pickle of such a module holds these."""

from anfold.nn.modules._hooks import RemovableHandle
from anfold.nn.modules._hooks import _Hook as ModuleHook

__all__ = ["ModuleHook", "RemovableHandle"]
