"""Kernels for x86 and Arm processors.

Work is described as a list of `ops`, which a `program` runs on torch's threads in one call. What each op does is
written in numba, under `source`, and compiled once for each machine by `library`.
"""
