"""What `--decoder` and `--decoder-precision` take. Imports no torch."""

DECODERS = ("full", "fast", "fast-ref", "preview", "auto")
DECODER_PRECISIONS = ("auto", "fp32", "bf16", "fp16", "int8", "fp8")
