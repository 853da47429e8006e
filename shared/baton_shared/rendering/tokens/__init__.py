"""Turns a rendered prompt into token ids, in a way that keeps message text from becoming control tokens."""
