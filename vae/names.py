"""What `--decoder` and `--decoder-precision` take. Imports no torch."""

DECODERS = ("full", "fast", "fast-ref", "preview", "auto", "diffusion")
FUSED_PRECISIONS = ("int8", "fp8", "quack")  # of H3's `full` and `fast`; the last is 16-bit on quack-kernels
DECODER_PRECISIONS = ("auto", "fp32", "bf16", "fp16", *FUSED_PRECISIONS)
