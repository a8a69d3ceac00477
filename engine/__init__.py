"""What any model needs: devices, checkpoints, 8-bit linears, fused row work, timing. Importing it loads no torch."""

from typing import TYPE_CHECKING

from .errors import InputError, RunError
from .lazy import lazy_exports

if TYPE_CHECKING:
    from .ops.swap import swap_linears

__all__ = ["InputError", "RunError", "swap_linears"]
__getattr__ = lazy_exports(__name__, {"swap_linears": "ops.swap"})
