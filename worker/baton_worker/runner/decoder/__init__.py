"""The one decoder: a model read into layers, each a mixer and a feed-forward, and one walk over those layers.

Nothing here computes. The walk calls the ops of a backend, and each device has a backend in `runner/backends`.
"""
