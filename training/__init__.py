"""Trains the demo model: a toy with H3's architecture and none of its weights. It imports nothing from h3gen."""
