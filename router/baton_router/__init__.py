"""The router: it serves the public APIs, sends requests to workers, and turns their tokens back into text."""
