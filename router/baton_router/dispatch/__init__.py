"""Sends a rendered request to its workers, and moves it to others if one is lost."""
