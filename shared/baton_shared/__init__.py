"""What routers and workers must agree on."""
