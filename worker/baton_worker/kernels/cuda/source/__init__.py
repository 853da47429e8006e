"""The kernels themselves. All that varies from step to step is in tensors or the grid, so that each compiles once for
a model, at start-up, and a CUDA graph can replay it. A `WIDTH` is a size rounded up to a power of two.
"""
