"""The one renderer: a chat goes in, token ids come out."""
