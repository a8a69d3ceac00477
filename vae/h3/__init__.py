"""H3's decoders: the full one, the Fast VAE, the preview and the audio decoder."""
