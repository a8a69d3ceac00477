"""What the families' text encoders share: tokenizers, layers that load one at a time, and the cache."""
