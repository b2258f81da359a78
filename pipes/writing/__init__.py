"""Writing, inspecting and repairing paged datasets."""

from .health import info, repair, verify
from .paged import Written, write_paged

__all__ = ["Written", "info", "repair", "verify", "write_paged"]
