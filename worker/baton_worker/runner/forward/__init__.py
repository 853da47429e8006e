"""The forward paths, which turn a packed batch of tokens into logits."""
