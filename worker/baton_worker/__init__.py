"""The worker: one engine that serves both the context and the generation role."""
