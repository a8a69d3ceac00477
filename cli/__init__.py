"""The `h3gen` command."""

from .app import main

__all__ = ["main"]
