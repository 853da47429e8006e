"""Finds a model's files and reads the facts that routers and workers both need. Loads no weights."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec import Struct

from baton_shared.errors import StartupError

_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
_FOREIGN_FOLDERS = ("onnx/*", "original/*", "metal/*", "runs/*")


class Checkpoint(Struct, frozen=True, kw_only=True):
    folder: Path
    hub_name: str | None  # None for a local folder
    config: dict[str, Any]
    generation_config: dict[str, Any]

    @classmethod
    def open(cls, model: str, revision: str | None = None) -> Self:
        """Find `model`, downloading all but its weights if it is a Hugging Face name."""
        is_folder = Path(model).expanduser().is_dir()
        if is_folder and revision:
            raise StartupError(f"--revision applies to a Hugging Face name, and {model} is a folder.")
        folder = Path(model).expanduser() if is_folder else _download(model, revision, _SMALL_FILES)
        if not (folder / "config.json").is_file():
            raise StartupError(f"{model} has no config.json. Name a checkpoint in transformers' format.")
        generation = folder / "generation_config.json"
        return cls(
            folder=folder,
            hub_name=None if is_folder else model,
            config=_read_object(folder / "config.json"),
            generation_config=_read_object(generation) if generation.is_file() else {},
        )

    def download_weights(self) -> None:
        if self.hub_name:
            _download(self.hub_name, self.commit, ("model*.safetensors",))

    @property
    def commit(self) -> str | None:
        """The revision that gives these very files again, without asking the hub. It names a snapshot's folder."""
        return self.folder.name if self.hub_name else None

    @property
    def text_config(self) -> dict[str, Any]:
        return {**self.config, **(self.config.get("text_config") or {})}

    @property
    def max_positions(self) -> int | None:
        return self.text_config.get("max_position_embeddings") or self.text_config.get("n_positions")

    @property
    def end_of_text_ids(self) -> frozenset[int]:
        ids = self.generation_config.get("eos_token_id")
        if ids is None:
            ids = self.text_config.get("eos_token_id")
        return frozenset([ids] if isinstance(ids, int) else ids or ())

    @property
    def fingerprint(self) -> str:
        """Of the config, less what changes when a checkpoint is merely saved again."""
        kept = {
            key: value for key, value in self.config.items() if key not in ("transformers_version", "_name_or_path")
        }
        return hashlib.sha256(msgspec.json.encode(kept, order="sorted")).hexdigest()[:16]


def _read_object(path: Path) -> dict[str, Any]:
    try:
        # Configs may hold Infinity, which only the standard library reads.
        return msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])
    except ValueError as error:
        raise StartupError(f"{path} is not a JSON object: {error}") from error


def _download(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=list(patterns), ignore_patterns=list(_FOREIGN_FOLDERS)
            )
        )
    except errors.GatedRepoError as error:
        raise StartupError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name} and set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"{name} has no revision {revision!r}. Check --revision.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise StartupError(
            f"{name} is neither a folder nor a model on Hugging Face. Check the name, or set HF_TOKEN if it is private."
        ) from error
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        raise StartupError(
            f"{name} is not in the local cache and could not be downloaded. "
            "Check the name, the network and HF_HUB_OFFLINE."
        ) from error
