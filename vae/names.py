"""What `--decoder` and `--decoder-precision` take. Imports no torch."""

DECODERS = ("full", "fast", "fast-ref", "preview", "auto")
FUSED_PRECISIONS = ("int8", "fp8", "quack")  # of `full` and `fast` alone; the last is 16-bit on quack-kernels
DECODER_PRECISIONS = ("auto", "fp32", "bf16", "fp16", *FUSED_PRECISIONS)
