"""Triton kernels for GPUs. `source` is what runs on the device, and the modules beside it launch that.

With TRITON_INTERPRET=1 they run on the CPU, in float32 and float16.
"""
