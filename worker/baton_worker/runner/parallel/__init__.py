"""Tensor parallelism: one worker whose model is divided among several devices."""
