"""Runs the model: a step goes in, sampled tokens come out."""
