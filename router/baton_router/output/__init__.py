"""Turns tokens back into text, and sorts that text into reasoning, answer and tool calls."""
