"""Our attention kernels.

`prepare` rounds q, k and v, a selector such as `sol` lists the exact blocks, and a loop (`cuda_loops`, `triton_loop`)
walks the lists. `operands` joins those steps. A lane is one head of one batch item.
"""
