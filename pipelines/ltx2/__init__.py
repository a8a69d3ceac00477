"""LTX-2, versions 2.0, 2.3 and 2.5."""
