"""Plays heavy requests beside an innocent tenant's stream, to show that no client can hurt another."""
