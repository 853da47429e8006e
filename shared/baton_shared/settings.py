"""Settings that routers and workers have in common.

A setting is declared once, as a field. Its flag, its `BATON_*` variable, its help and its check follow from that.
"""

from typing import Annotated

from msgspec import Meta, Struct


class MemberSettings(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    model: Annotated[str, Meta(min_length=1, description="A Hugging Face name or a folder.")]
    revision: Annotated[str | None, Meta(description="The model's branch, tag or commit on Hugging Face.")] = None
    redis: Annotated[str, Meta(description="The URL of the fleet's Redis.")] = "redis://127.0.0.1:6379"
    host: Annotated[str, Meta(description="The address to listen on.")] = "127.0.0.1"
    tls_cert: Annotated[str | None, Meta(description="A PEM certificate chain, to listen with TLS.")] = None
    tls_key: Annotated[str | None, Meta(description="Its private key, if that is in another file.")] = None
    tls_ca: Annotated[str | None, Meta(description="PEM certificates to trust when dialling workers.")] = None
    drain_seconds: Annotated[float, Meta(gt=0, le=86_400, description="How long requests may go on after SIGTERM.")] = (
        120.0
    )
    chat_template: Annotated[str | None, Meta(description="A Jinja file to use instead of the model's template.")] = (
        None
    )
