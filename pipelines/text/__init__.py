"""What the families' text encoders share: tokenizers, streamed layers, and the cache."""
