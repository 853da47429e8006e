"""The KV cache's tensors: where each layer lies in a page, and the pages themselves."""
