"""LTX-2's decoders: the convolutional one, the diffusion one, the preview and the audio decoder with its vocoder."""
