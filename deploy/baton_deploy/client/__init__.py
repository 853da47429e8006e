"""The commands that talk to a running router: status, scale and drain."""
