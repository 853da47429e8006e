"""A reply's structure: reasoning, tool calls and JSON, read from its text or enforced by a grammar."""
