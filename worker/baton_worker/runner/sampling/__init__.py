"""The parts of the sampler that depend on a request or on the tokens of a sequence so far."""
