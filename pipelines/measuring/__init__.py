"""Checks of results and of the machine: `compare`, `validate-vae` and `doctor`."""
