"""A model without weights that has a real model's tokenizer, and a template that takes tools and documents."""

import itertools
import json
import shutil
from pathlib import Path

from baton_shared.checkpoint import Checkpoint

_TEMPLATE = """
{%- if tools %}<|im_start|>system
<tools>{{ tools | tojson }}</tools> To call one, write <tool_call>{"name": ..., "arguments": ...}</tool_call><|im_end|>
{% endif %}
{%- if documents %}<|im_start|>system
<documents>{{ documents | tojson }}</documents><|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
"""


def write_stand_in(checkpoint: Checkpoint, folder: Path, **config: int) -> str:
    """`config` replaces entries of config.json. For a larger `vocab_size`, the tokenizer gets made-up tokens."""
    shutil.copyfile(checkpoint.folder / "tokenizer_config.json", folder / "tokenizer_config.json")
    tokenizer = json.loads((checkpoint.folder / "tokenizer.json").read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    words = [token for token in vocabulary if token.isalpha()]
    for ending, word in itertools.product(reversed(words), words):
        if len(vocabulary) >= config.get("vocab_size", 0):
            break
        vocabulary.setdefault(word + ending[-3:], len(vocabulary))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(checkpoint.config | config))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    return str(folder)
