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
    chat_template: Annotated[str | None, Meta(description="A Jinja file to use instead of the model's template.")] = (
        None
    )
