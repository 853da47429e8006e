"""Real chat templates, and small model folders built around them.

The templates are those that trl ships as data. The tokenizers are trained here, in a few milliseconds.
"""

import json
import re
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from baton_shared.checkpoint import Checkpoint
from baton_shared.rendering.renderer import Renderer
from baton_shared.rendering.tokens.vocabulary import Vocabulary

_FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
TEMPLATE_NAMES = sorted(path.stem for path in _FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))

BOS, EOS = "<s>", "</s>"
_BAR = "\uff5c"  # DeepSeek's full-width bar
_SPECIAL = re.compile(
    rf"<\|[\w\"]+\|?>|<\w+\|>|<{_BAR}[\w\u2581]+{_BAR}>|\[/?[A-Z_]{{4,}}\]|<(?:start|end)_of_\w+>|\[gMASK\]|<sop>"
)
# Real tokenizers have these as added tokens that are not special, so that decoding keeps them.
_NOT_SPECIAL = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")
_CORPUS = [
    "You are a helpful assistant. The user asks a question, and the assistant answers it in a few words.\n\n",
    "What is the weather in Paris today? It is sunny, with 21 degrees. Thank you!\n",
    '{"type": "function", "function": {"name": "get_weather", "arguments": {"city": "Paris"}}}',
    "system user assistant tool description parameters properties required string object    think",
]


def real_template(name):
    """The source of one of `TEMPLATE_NAMES`, such as "qwen3", "llama3_1" or "gptoss"."""
    return (_FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def _trained(style):
    tokenizer = Tokenizer(models.BPE())
    if style == "byte_level":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
        tokenizer.train_from_iterator(_CORPUS, trainer)
        return tokenizer.to_str()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.train_from_iterator(_CORPUS, trainers.BpeTrainer(show_progress=False))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    spec = json.loads(tokenizer.to_str())
    vocab = spec["model"]["vocab"]
    vocab.update({f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)})
    spec["model"]["byte_fallback"] = True
    return json.dumps(spec)


def small_tokenizer(source, *, style="byte_level", special=(), **flags):
    """A tokenizer that has the control tokens of the template `source`, and adds BOS.

    `style` is "byte_level" or "sentencepiece". `flags` are `AddedToken`'s, for the special tokens.
    """
    tokenizer = Tokenizer.from_str(_trained(style))
    flags = {"normalized": False} | flags
    specials = dict.fromkeys([BOS, EOS, *special, *_SPECIAL.findall(source)])
    tokenizer.add_special_tokens([AddedToken(text, special=True, **flags) for text in specials])
    others = dict.fromkeys(text for text in _NOT_SPECIAL.findall(source) if text not in specials)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in others])
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, tokenizer.token_to_id(BOS))]
    )
    return tokenizer


def small_renderer(source, tokenizer=None, *, eos=EOS):
    """A renderer without files or transformers. `source` is Jinja, or a dict of it by name."""
    templates = source if isinstance(source, dict) else {"default": source}
    tokenizer = tokenizer or small_tokenizer("".join(templates.values()), special=[eos])
    named_tokens = {"bos_token": BOS, "eos_token": eos}
    return Renderer(
        Vocabulary(
            tokenizer_json=tokenizer.to_str(), named_tokens=named_tokens, declared_controls=[], templates=templates
        )
    )


def model_folder(folder, source, *, eos=EOS, config=None, **tokenizer_options):
    """Write a model without weights into `folder`, and return its `Checkpoint`.

    `source` is Jinja, a dict of it by name, or None. `config` overrides entries of a tiny Llama's config.json.
    """
    templates = source if isinstance(source, dict) else {"default": source} if source else {}
    special = [eos, *tokenizer_options.pop("special", ())]
    tokenizer = small_tokenizer("".join(templates.values()), special=special, **tokenizer_options)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    token_ids = {"bos_token_id": tokenizer.token_to_id(BOS), "eos_token_id": tokenizer.token_to_id(eos)}
    llama = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 8192,
    }
    files = {
        "config.json": llama | token_ids | (config or {}),
        "generation_config.json": token_ids,
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BOS, "eos_token": eos},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    for name, text in templates.items():
        path = folder / ("chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja")
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
    return Checkpoint.open(str(folder))
