"""The `baton` command and the one-host supervisor."""

# A command that fails prints one line with this prefix. The supervisor looks for it in a child's output.
ERROR_PREFIX = "baton: error: "
