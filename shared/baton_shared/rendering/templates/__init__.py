"""Chat templates: runs one in a sandbox, and finds out what it reads and which shape of message it expects."""
