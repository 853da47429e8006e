"""The router: public APIs in, tokens back out as text."""
