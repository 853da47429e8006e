"""The fleet's table in Redis: its entries, and the connection to the Redis that holds them."""

from baton_shared.table.client import Client, connect
from baton_shared.table.entries import (
    CHANGES_PER_READ,
    EXPIRY_SECONDS,
    HEARTBEAT_SECONDS,
    Change,
    Model,
    Registration,
    TableReader,
    TableWriter,
    split_hints,
)

__all__ = [
    "CHANGES_PER_READ",
    "EXPIRY_SECONDS",
    "HEARTBEAT_SECONDS",
    "Change",
    "Client",
    "Model",
    "Registration",
    "TableReader",
    "TableWriter",
    "connect",
    "split_hints",
]
