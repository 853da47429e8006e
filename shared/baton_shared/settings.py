"""Settings that routers and workers have in common.

A setting is declared once, as a field. Its flag, `BATON_*` variable, help and check are derived from that field.
"""

from enum import Enum
from typing import Annotated, Any

from msgspec import Meta, Struct


class Group(Enum):
    """The headings under which `--help` and the manual list settings, in the order in which they appear."""

    MODEL = "Model"
    FLEET = "Fleet"
    NETWORK = "Network"
    SECURITY = "Keys and TLS"
    PROMPTS = "Prompts"
    APIS = "APIs"
    DEVICE = "Device"
    CACHE = "KV cache"
    SCHEDULING = "Scheduling"
    TESTING = "Testing without weights"
    GENERAL = "General"


def setting(group: Group, description: str, **limits: Any) -> Meta:
    """Annotates a field as a setting. `limits` are msgspec's constraints on its value, such as `ge=1`."""
    return Meta(title=group.value, description=description, **limits)


class MemberSettings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    model: Annotated[
        str, setting(Group.MODEL, "The model's name on Hugging Face, or the folder that holds it.", min_length=1)
    ]
    revision: Annotated[str | None, setting(Group.MODEL, "The model's branch, tag or commit on Hugging Face.")] = None
    redis: Annotated[
        str,
        setting(
            Group.FLEET,
            "The URL of the Redis through which the fleet's routers and workers find each other. "
            "For Sentinel, write redis+sentinel://HOST:PORT,HOST:PORT/NAME.",
        ),
    ] = "redis://127.0.0.1:6379"
    host: Annotated[str, setting(Group.NETWORK, "The address to listen on.")] = "127.0.0.1"
    tls_cert: Annotated[
        str | None,
        setting(Group.SECURITY, "A PEM file with a certificate chain. If it is given, the server listens with TLS."),
    ] = None
    tls_key: Annotated[
        str | None,
        setting(Group.SECURITY, "A PEM file with the certificate's private key, if --tls-cert does not include it."),
    ] = None
    tls_ca: Annotated[
        str | None, setting(Group.SECURITY, "A PEM file with the certificates to trust when connecting to workers.")
    ] = None
    drain_seconds: Annotated[
        float, setting(Group.FLEET, "How long running requests get to finish after SIGTERM.", gt=0, le=86_400)
    ] = 120.0
    chat_template: Annotated[
        str | None, setting(Group.PROMPTS, "A Jinja file to use instead of the model's chat template.")
    ] = None
