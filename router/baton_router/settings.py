"""A router's settings."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from baton_shared.settings import MemberSettings

# Each process of a router that has several is given these.
LISTENER_VARIABLE = "BATON_LISTENER"  # the descriptor of the socket that they share
METRICS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"  # the folder where prometheus_client keeps the values of each


class RouterSettings(MemberSettings, kw_only=True, frozen=True):
    port: Annotated[int, Meta(ge=0, le=65535, description="The port of the public APIs.")] = 8000
    processes: Annotated[
        int, Meta(ge=1, le=64, description="How many processes serve that port. Each can fill one core.")
    ] = 1
    served_model_name: Annotated[
        tuple[str, ...], Meta(description="A name that clients may send instead of MODEL; * accepts any.")
    ] = ()
    disaggregate: Annotated[
        Literal["always", "auto"],
        Meta(description="With auto, a generation worker that has little left to compute does both phases."),
    ] = "always"
    api_key: Annotated[tuple[str, ...], Meta(description="A key that clients must send. Each is a tenant.")] = ()
    api_keys_file: Annotated[
        str | None, Meta(description="A file with a tenant's name and a key on each line. It is reloaded live.")
    ] = None
    admin_key: Annotated[str | None, Meta(description="The key for /admin/*.")] = None
    allow_keyless: Annotated[bool, Meta(description="Listen beyond loopback without an API key.")] = False
    max_body_bytes: Annotated[int, Meta(ge=1024, description="The largest request body.")] = 16 * 2**20
    default_chat_template_kwargs: Annotated[
        dict[str, Any], Meta(description="Template controls for requests that do not set them, as a JSON object.")
    ] = field(default_factory=dict)
    allow_unused_chat_template_kwargs: Annotated[
        bool, Meta(description="Warn about a control that the template never reads, instead of refusing it.")
    ] = False
    images: Annotated[
        Literal["refuse", "placeholder"], Meta(description="Refuse an image, or put a note to the model in its place.")
    ] = "refuse"
    keep_alive_seconds: Annotated[
        float, Meta(gt=0, le=3600, description="A stream that was silent for one such interval gets a keep-alive.")
    ] = 5.0
    response_store_seconds: Annotated[
        int, Meta(ge=1, le=2**31, description="How long a stored response of the Responses API is kept.")
    ] = 24 * 3600
    response_store_bytes: Annotated[
        int, Meta(ge=1024, le=2**50, description="How much each tenant's stored responses may take in Redis.")
    ] = 256 * 2**20
    rerender_share: Annotated[
        float, Meta(ge=0, le=1, description="The share of requests that a worker renders again, as a check.")
    ] = 0.01
