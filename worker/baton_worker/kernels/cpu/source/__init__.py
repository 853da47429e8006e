"""The kernels in numba. Only the compiler's process imports them: `python -m` this package, with a bundle and a form.

Each op has two functions. One counts its tasks, given the number of threads, and the other does one task.
"""
