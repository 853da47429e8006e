"""How the members of a fleet talk to each other: connections, signatures and messages."""
