"""Replays a trace through the real placement, scheduler and cache, in virtual time."""
