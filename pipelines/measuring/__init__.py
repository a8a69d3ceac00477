"""Measuring results and the machine: `compare`, `profile`, `validate-vae` and `doctor`."""
