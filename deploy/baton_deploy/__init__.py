"""The `baton` command and the one-host supervisor."""

ERROR_PREFIX = "baton: error: "  # starts a refusal's one line, which is how the supervisor knows a child's
