"""Starts child processes, and keeps them running."""
