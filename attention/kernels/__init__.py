"""Our Triton attention: `prepare` rounds the operands, `route` lists the exact blocks, `forward` walks the lists."""
