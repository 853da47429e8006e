"""Downloads a model's files from Hugging Face, or finds them in its local cache."""

import glob
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from baton_shared.errors import StartupError

_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
_FOREIGN_FOLDERS = ("onnx/*", "original/*", "metal/*", "runs/*")
# transformers fetches only the files that it reads. If a repository has one of these, its cache has it too.
_ESSENTIAL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)


def download_small_files(name: str, revision: str | None) -> Path:
    """Return the folder of a snapshot that has everything but the weights."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    with _explaining_failures(name, revision):
        try:
            return _snapshot(name, revision, _SMALL_FILES)
        except LocalEntryNotFoundError:  # the hub cannot be reached, and the cache lacks some file
            return _snapshot(name, revision, _ESSENTIAL_FILES, from_cache=True)


def download_files(name: str, revision: str | None, files: Iterable[str]) -> None:
    """Download those of `files` that the repository has."""
    with _explaining_failures(name, revision):
        _snapshot(name, revision, [glob.escape(file) for file in files])


def _snapshot(name: str, revision: str | None, patterns: Sequence[str], *, from_cache: bool = False) -> Path:
    from huggingface_hub import snapshot_download

    folder = snapshot_download(
        name,
        revision=revision,
        allow_patterns=list(patterns),
        ignore_patterns=list(_FOREIGN_FOLDERS),
        local_files_only=from_cache,
    )
    return Path(folder)


@contextmanager
def _explaining_failures(name: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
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
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError, errors.OfflineModeIsEnabled) as error:
        raise StartupError(
            f"{name} is not in the local cache and could not be downloaded. "
            "Check the name, the network and HF_HUB_OFFLINE."
        ) from error
    except Exception as error:  # the disk, the HTTP client and the Xet client each raise their own types
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        raise StartupError(
            f"The download of {name} failed ({reason}). Check the network, and that {constants.HF_HUB_CACHE} can be "
            "written and has room, or set HF_HOME to another folder. Then start again."
        ) from error
