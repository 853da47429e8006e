"""Replays a trace through the real router and workers in virtual time, without a model, sockets or Redis."""
