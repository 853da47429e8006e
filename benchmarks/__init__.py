"""Measures OpenAI-compatible servers against each other, taking turns on the same cores."""
