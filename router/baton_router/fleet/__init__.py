"""The router's view of its workers. It holds nothing that it cannot rebuild."""
