"""The kernels of `engine/ops`, whose torch references are their specification, and what launches them."""
