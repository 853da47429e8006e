"""From a checkpoint to a model that has passed the start-up check."""
