"""Each device's ops for the decoder's walk, and its form of a linear layer."""
