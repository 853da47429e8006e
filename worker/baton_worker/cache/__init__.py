"""The bookkeeping of the KV cache. It deals in page numbers and holds no tensors."""
