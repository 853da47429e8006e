"""What the benchmarks are built from: workloads, a client that times them, and figures from its timings."""
