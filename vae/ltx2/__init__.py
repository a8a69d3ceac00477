"""LTX-2's decoders: the convolutional one, the diffusion one and the audio chain."""
