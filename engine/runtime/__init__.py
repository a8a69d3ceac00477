"""What a model runs on: the device, its memory, offloading, ranks, CUDA Graphs and the step cache."""
