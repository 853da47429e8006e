"""The worker's side of the fleet: its server, the admission of requests, its replies, and its entries in Redis."""
