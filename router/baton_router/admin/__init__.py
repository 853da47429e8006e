"""What operators use: health, metrics, the /admin routes and the console."""
