"""`baton render`: turns a request into a prompt with the router's own code, and prints that prompt."""

import sys
from pathlib import Path

from baton_deploy.settings import RenderSettings
from baton_router.apis.chat.request import ChatBody, conversation_of
from baton_router.intake.body import decode
from baton_router.intake.service import chat_of
from baton_router.settings import RouterSettings
from baton_shared.checkpoint import Checkpoint
from baton_shared.errors import RequestError, StartupError
from baton_shared.rendering.renderer import Renderer
from baton_shared.rendering.report import report


def run(settings: RenderSettings, router: RouterSettings) -> None:
    try:
        conversation = conversation_of(decode(_read(settings.request), ChatBody), router.images)
        renderer = Renderer.load(Checkpoint.open(router.model, router.revision), router.chat_template)
        renderer.check_defaults(router.default_chat_template_kwargs)
        shown = report(renderer, chat_of(conversation, router))
    except RequestError as error:
        raise StartupError(error.message) from error
    # Standard output gets the exact prompt and nothing else, so that it can be piped or compared.
    sys.stdout.buffer.write(shown.prompt.encode())
    sys.stdout.flush()
    print(f"\n{shown.summary()}", file=sys.stderr)


def _read(path: str | None) -> bytes:
    if path is None:
        if sys.stdin.isatty():
            raise StartupError("Give a Chat Completions request as --request FILE, or on standard input.")
        return sys.stdin.buffer.read()
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise StartupError(f"--request {path} cannot be read: {error.strerror}.") from error
