"""The `baton` command and the one-host supervisor."""
