"""The model that is measured, as a folder without weights, and the work that its steps cannot avoid."""

from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

from msgspec import Struct
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

_SPECIAL_TOKENS = ["<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_HEAD_SIZE = 128


class Subject(Struct, frozen=True, kw_only=True):
    """The shape of a Llama model."""

    layers: int
    heads: int
    kv_heads: int
    mlp_size: int
    vocab_size: int

    @property
    def _layer_parameters(self) -> int:
        return (
            self.layers * self.heads * _HEAD_SIZE * (2 * (self.heads + self.kv_heads) * _HEAD_SIZE + 3 * self.mlp_size)
        )

    def values_read(self, num_cached_tokens: int) -> int:
        """The bytes that one generation step reads: every layer, the head, and the KV of all its sequences."""
        cache = num_cached_tokens * self.layers * 2 * self.kv_heads * _HEAD_SIZE
        return self._layer_parameters + self.vocab_size * self.heads * _HEAD_SIZE + cache

    def operations(self, num_tokens: int) -> int:
        """The arithmetic of a context phase, with causal attention."""
        return 2 * num_tokens * (self._layer_parameters + num_tokens * self.layers * self.heads * _HEAD_SIZE)

    def write(self, folder: Path) -> PreTrainedTokenizerFast:
        shape = {
            "hidden_size": self.heads * _HEAD_SIZE,
            "intermediate_size": self.mlp_size,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocab_size,
        }
        rest = {"max_position_embeddings": 16384, "bos_token_id": None, "eos_token_id": 1}
        LlamaConfig.from_dict(shape | rest).save_pretrained(folder)
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=self._tokenizer(), eos_token=_SPECIAL_TOKENS[1], chat_template=_TEMPLATE
        )
        tokenizer.save_pretrained(folder)
        return tokenizer

    def _tokenizer(self) -> Tokenizer:
        """The tokens are bytes, and short words after a space, so that random output encodes to the same tokens."""
        tokens = [*_SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
        words = (
            "Ġ" + "".join(letters) for length in range(1, 5) for letters in product(ascii_lowercase, repeat=length)
        )
        merges = [(word[:-1], word[-1]) for word in islice(words, self.vocab_size - len(tokens))]
        tokens += map("".join, merges)
        tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(_SPECIAL_TOKENS)
        return tokenizer


LLAMA_8B = Subject(layers=32, heads=32, kv_heads=8, mlp_size=14336, vocab_size=128256)
TINY = Subject(layers=1, heads=2, kv_heads=1, mlp_size=256, vocab_size=8192)
