"""A router's settings."""

from typing import Annotated, Any, Literal

from msgspec import field

from baton_shared.settings import Group, MemberSettings, setting

# With --processes, each of the router's processes gets these two variables.
LISTENER_VARIABLE = "BATON_LISTENER"  # the descriptor of the socket that they share
METRICS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"  # the folder where prometheus_client keeps the values of each


class RouterSettings(MemberSettings, kw_only=True, frozen=True):
    port: Annotated[int, setting(Group.NETWORK, "The port on which clients reach the APIs.", ge=0, le=65535)] = 8000
    processes: Annotated[
        int, setting(Group.NETWORK, "How many router processes share the port. Each can use one CPU core.", ge=1, le=64)
    ] = 1
    served_model_name: Annotated[
        tuple[str, ...],
        setting(Group.MODEL, "Another name by which clients may ask for the model. With * any name is accepted."),
    ] = ()
    disaggregate: Annotated[
        Literal["always", "auto"],
        setting(
            Group.FLEET,
            "When to run context (prefill) and generation (decode) on separate workers. With auto, a generation "
            "worker runs both if little of the prompt is left to compute.",
        ),
    ] = "always"
    api_key: Annotated[
        tuple[str, ...],
        setting(
            Group.SECURITY,
            "A key that clients must send. Each key is a separate tenant, and tenants share no cached prompts.",
        ),
    ] = ()
    api_keys_file: Annotated[
        str | None,
        setting(Group.SECURITY, "A file with a tenant's name and a key on each line. Changes apply without a restart."),
    ] = None
    admin_key: Annotated[str | None, setting(Group.SECURITY, "The key that the /admin/* routes require.")] = None
    metrics_key: Annotated[
        str | None, setting(Group.SECURITY, "A key that opens /metrics and nothing else, for Prometheus to send.")
    ] = None
    cors_origin: Annotated[
        tuple[str, ...],
        setting(
            Group.SECURITY,
            "An origin, such as https://app.example.com, whose web pages may call the APIs. With * any page may.",
        ),
    ] = ()
    allow_keyless: Annotated[
        bool,
        setting(Group.SECURITY, "Allow the router to listen on an address other than loopback without any API key."),
    ] = False
    max_body_bytes: Annotated[
        int, setting(Group.APIS, "The size of the largest request body that is accepted.", ge=1024)
    ] = 16 * 2**20
    client_timeout_seconds: Annotated[
        float,
        setting(
            Group.NETWORK,
            "How long a client may take to send a request's headers, to send its body, or to read on in a reply. An "
            "idle connection is closed after this time too.",
            gt=0,
            le=86_400,
        ),
    ] = 75.0
    tenant_buffer_bytes: Annotated[
        int,
        setting(
            Group.APIS,
            "How much of a router process's memory each tenant's unfinished uploads and unread replies may take.",
            ge=1024,
        ),
    ] = 256 * 2**20
    default_chat_template_kwargs: Annotated[
        dict[str, Any],
        setting(Group.PROMPTS, "Default values for the chat_template_kwargs that a request does not set."),
    ] = field(default_factory=dict)
    allow_unused_chat_template_kwargs: Annotated[
        bool,
        setting(
            Group.PROMPTS,
            "If chat_template_kwargs has a key that the template never reads, warn instead of refusing the request.",
        ),
    ] = False
    images: Annotated[
        Literal["refuse", "placeholder"],
        setting(
            Group.PROMPTS,
            "What to do with an image in a request: refuse the request, or replace the image with a short note to "
            "the model.",
        ),
    ] = "refuse"
    keep_alive_seconds: Annotated[
        float,
        setting(Group.APIS, "How long a stream may be silent before the router sends a keep-alive.", gt=0, le=3600),
    ] = 5.0
    response_store_seconds: Annotated[
        int, setting(Group.APIS, "How long a stored response of the Responses API is kept.", ge=1, le=2**31)
    ] = 24 * 3600
    response_store_bytes: Annotated[
        int, setting(Group.APIS, "How much space each tenant's stored responses may take in Redis.", ge=1024, le=2**50)
    ] = 256 * 2**20
    rerender_share: Annotated[
        float,
        setting(
            Group.PROMPTS,
            "The fraction of requests whose prompt a worker renders again, to check that it gets the same tokens as "
            "the router.",
            ge=0,
            le=1,
        ),
    ] = 0.01

    @property
    def has_api_keys(self) -> bool:
        return bool(self.api_key or self.api_keys_file)

    @property
    def needs_admin_key(self) -> bool:
        """The /admin routes are open only on a router that has no key and that serves its own host alone."""
        return bool(self.has_api_keys or self.admin_key or self.metrics_key or self.allow_keyless)
