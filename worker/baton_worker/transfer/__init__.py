"""Moves KV blocks between workers, by TCP or through shared memory, and keeps them under a lease until then."""
