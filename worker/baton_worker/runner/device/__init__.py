"""The processor or GPU: which one to use, in which dtype, and how much memory it has."""
