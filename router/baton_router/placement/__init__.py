"""Chooses the workers for a request. This is plain code without I/O."""
