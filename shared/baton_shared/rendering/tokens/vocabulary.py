"""Loads a model's tokenizer and templates as transformers would, and keeps only plain data.

Reading `tokenizer.json` is not enough, because transformers rebuilds many tokenizers from their class, and the rebuilt
tokenizer can give different ids.
"""

import subprocess
import sys
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct

from baton_shared.errors import StartupError


class Vocabulary(Struct, frozen=True, kw_only=True):
    tokenizer_json: str
    named_tokens: dict[str, str]  # `bos_token` and its like, which templates read as variables
    declared_controls: list[str]  # tokens that the model calls control tokens, although they are not special
    templates: dict[str, str]  # Jinja source by name

    @classmethod
    def load(cls, folder: Path) -> Self:
        if "torch" in sys.modules:
            return cls._read(folder)
        # AutoTokenizer imports torch if it is installed. That takes seconds, and 240 MB that a router would never use,
        # so the tokenizer is read in a child process.
        child = subprocess.run([sys.executable, "-P", "-m", __name__, folder], capture_output=True, check=False)
        if child.returncode:
            reason = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise StartupError(reason or f"The process that reads the tokenizer ended with status {child.returncode}.")
        return msgspec.msgpack.decode(child.stdout, type=cls)

    @classmethod
    def _read(cls, folder: Path) -> Self:
        from transformers import AutoTokenizer, TokenizersBackend

        advice = "Name a checkpoint that has a valid tokenizer.json."
        try:
            # Where mistral-common is installed, transformers would otherwise hand tekken.json to that library.
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
        except Exception as error:  # the tokenizers library raises nothing narrower
            reason = " ".join(str(error).split())
            raise StartupError(f"The tokenizer in {folder} cannot be loaded ({reason}). {advice}") from error
        # With no files at all, transformers makes a tokenizer that has only its special tokens.
        if not isinstance(tokenizer, TokenizersBackend) or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise StartupError(f"{folder} has no tokenizer that the tokenizers library can run. {advice}")
        backend = tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        templates = tokenizer.chat_template or {}
        return cls(
            tokenizer_json=backend.to_str(),
            named_tokens=tokenizer.special_tokens_map,
            declared_controls=list(tokenizer.chat_control_tokens or ()),
            templates={"default": templates} if isinstance(templates, str) else templates,
        )


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers then takes it for not installed
    reply, sys.stdout = sys.stdout.buffer, sys.stderr
    try:
        reply.write(msgspec.msgpack.encode(Vocabulary._read(Path(sys.argv[1]))))
    except StartupError as error:
        sys.exit(str(error))
