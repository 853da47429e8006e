import random
import struct
from array import array
from hashlib import sha256
from itertools import takewhile

from baton_shared.block_keys import Branch, Chain, root_key
from baton_shared.wire.signing import Key

ROOT = bytes(range(32))


def test_each_key_hashes_its_parent_and_its_tokens():
    chain = Chain(ROOT, array("I", [1, 2, 3, 70_000, 5]), 2)
    first = sha256(ROOT + struct.pack("<2I", 1, 2)).digest()
    second = sha256(first + struct.pack("<2I", 3, 70_000)).digest()
    assert chain.hints() == [first[:8], second[:8]]
    chain.token_ids.append(6)
    assert chain.key(3) == sha256(second + struct.pack("<2I", 5, 6)).digest()


def test_the_root_depends_on_the_secret_and_on_each_part_apart():
    parts = [("m", "ab", "c"), ("m", "a", "bc"), ("ma", "b", "c"), ("m", "ab", "")]
    roots = {root_key(Key(secret), *part) for secret in ("one", "two") for part in parts}
    assert len(roots) == 8


def test_shared_blocks_are_those_of_the_common_prefix():
    generator = random.Random(0)
    for _ in range(300):
        one = generator.choices(range(2), k=generator.randint(0, 40))
        other = one[: generator.randint(0, 40)] + generator.choices(range(2), k=generator.randint(0, 9))
        common = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))) // 4
        chains = [Chain(ROOT, array("I", tokens), 4) for tokens in (one, other)]
        assert chains[0].shared_blocks(chains[1], 2, len(one) // 4) == (common if common >= 2 else 0)


def test_a_branch_has_the_keys_and_paths_of_a_chain_of_its_tokens():
    tokens = array("I", range(23))
    whole = Chain(ROOT, tokens, 4)
    for length in range(len(tokens) + 1):
        branch = Branch(Chain(ROOT, tokens[:length], 4), tokens)
        assert [branch.path(index, 22) for index in range(6)] == [whole.path(index, 22) for index in range(6)]
        assert branch.hints() == whole.hints()
