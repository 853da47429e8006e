"""The public APIs. Each adapts its request to the one internal request, and formats the one stream of deltas."""
