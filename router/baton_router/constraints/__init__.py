"""Structured output: turns a request's schema and tools into a grammar that a worker enforces."""
