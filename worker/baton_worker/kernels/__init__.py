"""Compute kernels. The plain-torch ones run anywhere and are the reference for the rest."""
