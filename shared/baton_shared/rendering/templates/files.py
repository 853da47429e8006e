"""Reads chat templates from the files that a tokenizer does not read for itself."""

from pathlib import Path

import msgspec
from msgspec import Struct

from baton_shared.errors import StartupError

# Multimodal checkpoints may keep their template with the processor instead of the tokenizer.
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")


class _NamedTemplate(Struct):
    name: str
    template: str


class _Config(Struct):
    chat_template: str | list[_NamedTemplate] | dict[str, str] | None = None


def processor_templates(folder: Path) -> dict[str, str]:
    """The templates of a checkpoint's processor, by name."""
    for path in (folder / name for name in _PROCESSOR_FILES):
        if path.is_file() and (templates := _templates_in_json(path, _read_text(path))):
            return templates
    return {}


def given_templates(file: str) -> dict[str, str]:
    """The templates of `--chat-template FILE`, by name. The file is Jinja, or JSON with a `chat_template` key."""
    path = Path(file).expanduser()
    source = _read_text(path)
    if path.suffix.lower() == ".json" or _is_json(source):
        if templates := _templates_in_json(path, source):
            return templates
        raise StartupError(f"--chat-template names {path}, which has no chat_template key. Give a Jinja template.")
    if not source.strip():
        raise StartupError(f"--chat-template names an empty file, {path}. Give a Jinja template.")
    # Blank lines after the last statement come from the editor, and are not meant for the prompt.
    return {"default": source.rstrip() if source.rstrip().endswith("%}") else source}


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be read ({error}). Give --chat-template a Jinja file in UTF-8.") from error


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except msgspec.DecodeError:
        return False
    return True


def _templates_in_json(path: Path, text: str) -> dict[str, str]:
    try:
        found = msgspec.json.decode(text, type=_Config).chat_template
    except (msgspec.DecodeError, msgspec.ValidationError) as error:
        raise StartupError(
            f"{path} is not a JSON object with a chat_template ({error}). Give a Jinja file with --chat-template."
        ) from error
    if not found:
        return {}
    if isinstance(found, list):
        return {each.name: each.template for each in found}
    return {"default": found} if isinstance(found, str) else found
