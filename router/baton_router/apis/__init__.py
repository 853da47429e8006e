"""The public APIs. Each converts its body to a `ParsedRequest`, and formats a `RequestOutput` as its reply."""
