"""Array fields read straight into GPU memory, through kvikio and GPUDirect Storage."""

from .column import on_device
from .status import GdsStatus, gds_status

__all__ = ["GdsStatus", "gds_status", "on_device"]
