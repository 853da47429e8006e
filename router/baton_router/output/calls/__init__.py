"""Reads tool calls as they stream, and turns their arguments into JSON, whatever syntax the model writes them in."""
