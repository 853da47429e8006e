"""What a client may make the router hold, for how long, and from which web pages it may call."""
