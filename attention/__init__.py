"""Dense, Sage (8-bit) and Sol sparse attention behind one call."""

from typing import TYPE_CHECKING

from ..engine.lazy import lazy_exports
from .methods import SparsePolicy

if TYPE_CHECKING:
    from .interface import Attention
    from .switch import switch_attention

__all__ = ["Attention", "SparsePolicy", "switch_attention"]
__getattr__ = lazy_exports(__name__, {"Attention": "interface", "switch_attention": "switch"})
