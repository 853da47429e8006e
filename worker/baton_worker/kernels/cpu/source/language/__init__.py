"""What the kernels are written in: functions, pointers and vectors, on top of numba."""
