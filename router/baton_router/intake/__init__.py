"""Takes a request in: identifies its tenant, reads its body, and renders it to token ids."""
