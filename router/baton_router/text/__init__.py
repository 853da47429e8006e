"""Tokens back into text, one token at a time."""
