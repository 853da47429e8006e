"""The `baton` command line: its commands, and the flags, variables and file that give their settings."""
