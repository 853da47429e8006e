"""What routers and workers write to their logs, and what they keep out of them."""
