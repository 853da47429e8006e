"""Measures a fleet on one GPU against that GPU's own limits, and against transformers' continuous batching."""
