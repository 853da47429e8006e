"""Finds a model's files and reads the facts that routers and workers both need. Loads no weights."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec import Struct

from baton_shared import hub
from baton_shared.errors import StartupError

_WEIGHTS = "model.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"


class Checkpoint(Struct, frozen=True, kw_only=True):
    folder: Path
    hub_name: str | None  # None for a local folder
    config: dict[str, Any]
    generation_config: dict[str, Any]
    tokenizer_end_ids: frozenset[int] = frozenset()  # the end-of-text ids that the tokenizer's files give

    @classmethod
    def open(cls, model: str, revision: str | None = None) -> Self:
        """Find `model`, downloading all but its weights if it is a Hugging Face name."""
        is_folder = Path(model).expanduser().is_dir()
        if is_folder and revision:
            raise StartupError(f"--revision applies to a Hugging Face name, and {model} is a folder.")
        folder = Path(model).expanduser() if is_folder else hub.download_small_files(model, revision)
        if not (folder / "config.json").is_file():
            raise StartupError(f"{model} has no config.json. Name a checkpoint in transformers' format.")
        config = _read_object(folder / "config.json")
        return cls(
            folder=folder,
            hub_name=None if is_folder else model,
            config=config,
            generation_config=_read_optional(folder / "generation_config.json"),
            tokenizer_end_ids=_tokenizer_end_ids(folder, config),
        )

    @property
    def has_weights(self) -> bool:
        return all((self.folder / name).is_file() for name in weight_names(self.folder))

    def download_weights(self) -> None:
        if self.hub_name and not self.has_weights:
            # A repository may have a single file beside the index of shards that it once had.
            hub.download_files(self.hub_name, self.commit, {_WEIGHTS, *weight_names(self.folder)})

    @property
    def commit(self) -> str | None:
        """The revision that gives these very files again, without asking the hub. It names a snapshot's folder."""
        return self.folder.name if self.hub_name else None

    @property
    def text_config(self) -> dict[str, Any]:
        return {**self.config, **(self.config.get("text_config") or {})}

    @property
    def max_positions(self) -> int | None:
        config = self.text_config
        stated = config.get("max_position_embeddings") or config.get("n_positions")
        return scaled_positions(stated, config.get("rope_scaling") or config.get("rope_parameters"))

    @property
    def end_of_text_ids(self) -> frozenset[int]:
        """Every token that ends an answer. A fine-tune often names its own only in the tokenizer's files."""
        ids = self.generation_config.get("eos_token_id")
        if ids is None:
            ids = self.text_config.get("eos_token_id")
        return self.tokenizer_end_ids.union(_as_ids(ids))

    @property
    def fingerprint(self) -> str:
        """Of the config, less what changes when a checkpoint is merely saved again."""
        kept = {
            key: value for key, value in self.config.items() if key not in ("transformers_version", "_name_or_path")
        }
        return hashlib.sha256(msgspec.json.encode(kept, order="sorted")).hexdigest()[:16]


def rope_sets(rope: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """A config's rotary parameters. It has either one set, or one set for each layer type."""
    return (parameters for parameters in (rope, *(rope or {}).values()) if isinstance(parameters, dict))


def scaled_positions(stated: int | None, rope: dict[str, Any] | None) -> int | None:
    """How many positions a model has, given its `max_position_embeddings` and its rotary parameters.

    Model cards say to add YaRN to a config without raising `max_position_embeddings`, so YaRN's own length counts too.
    """
    if not stated:
        return None
    lengths = [
        int((parameters.get("original_max_position_embeddings") or stated) * (parameters.get("factor") or 1))
        for parameters in rope_sets(rope)
        if parameters.get("rope_type", parameters.get("type")) == "yarn"
    ]
    return max(stated, min(lengths, default=stated))


def weight_names(folder: Path) -> list[str]:
    """The safetensors files that transformers would read, relative to `folder`. They need not exist yet."""
    if (folder / _WEIGHTS).is_file() or not (folder / _WEIGHT_INDEX).is_file():
        return [_WEIGHTS]
    try:
        shards = msgspec.json.decode((folder / _WEIGHT_INDEX).read_bytes(), type=_WeightIndex).weight_map
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise StartupError(f"The index of the weights in {folder} is damaged ({error}). Fetch it again.") from error
    return sorted(set(shards.values()))


class _WeightIndex(Struct):
    weight_map: dict[str, str]


class _AddedToken(Struct):
    id: int
    content: str


class _TokenizerFile(Struct):
    added_tokens: list[_AddedToken] = []


def _tokenizer_end_ids(folder: Path, config: dict[str, Any]) -> frozenset[int]:
    """The tokens that the tokenizer names as an end, and those of the config's that it knows as added tokens.

    The second kind is checked because a config may keep its class's default id, which can be an ordinary word.
    """
    tokenizer_config = _read_optional(folder / "tokenizer_config.json")
    added = _added_token_ids(folder, tokenizer_config)
    named = [
        settings.get(key)
        for settings in (tokenizer_config, _read_optional(folder / "special_tokens_map.json"))
        for key in ("eos_token", "eot_token")
    ]
    texts = [token.get("content") if isinstance(token, dict) else token for token in named]
    configured = {*_as_ids(config.get("eos_token_id")), *_as_ids((config.get("text_config") or {}).get("eos_token_id"))}
    return frozenset(token_id for text, token_id in added.items() if text in texts or token_id in configured)


def _added_token_ids(folder: Path, tokenizer_config: dict[str, Any]) -> dict[str, int]:
    """The ids of the tokenizer's added tokens, from each of the three files that may list them."""
    ids = _read_optional(folder / "added_tokens.json")
    ids |= {token["content"]: int(key) for key, token in (tokenizer_config.get("added_tokens_decoder") or {}).items()}
    with suppress(OSError, ValueError, msgspec.MsgspecError):  # loading the tokenizer reports what is wrong with it
        tokens = msgspec.json.decode((folder / "tokenizer.json").read_bytes(), type=_TokenizerFile).added_tokens
        ids |= {token.content: token.id for token in tokens}
    return ids


def _as_ids(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []


def _read_optional(path: Path) -> dict[str, Any]:
    return _read_object(path) if path.is_file() else {}


def _read_object(path: Path) -> dict[str, Any]:
    try:
        # Configs may hold Infinity, which only the standard library reads.
        return msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, msgspec.ValidationError) as error:
        raise StartupError(f"{path} is not a JSON object: {error}") from error
