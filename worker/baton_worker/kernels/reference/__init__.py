"""Plain-torch kernels for any device and dtype. The tuned kernels are tested against them."""
