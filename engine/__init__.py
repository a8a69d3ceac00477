"""What any model needs: devices, checkpoints, 8-bit linears, fused row work, timing. Importing it loads no torch."""

from .errors import InputError, RunError

__all__ = ["InputError", "RunError"]
