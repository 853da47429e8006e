"""`baton up`: a whole fleet on one host."""
