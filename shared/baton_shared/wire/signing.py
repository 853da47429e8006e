"""Proves that bytes come from a member of the fleet: HMAC-SHA256 under keys derived from its secret."""

import hmac
import os
import struct
import time
from collections import deque
from typing import Literal, Self

from baton_shared.errors import StartupError

FORMAT_VERSION = 1
MAC_BYTES = 32
MIN_SECRET_LENGTH = 16
ENVELOPE_SECONDS = 60.0  # also how far the clocks of two hosts may differ

_SEAL = struct.Struct("!B4s")  # format version, key id
_ADDRESS = struct.Struct("!d16s16s")  # expiry, nonce, the receiver's boot id


Reason = Literal["unsigned", "unknown format", "another secret", "altered", "misaddressed", "expired", "replayed"]


class SignatureError(Exception):
    """Bytes that are not to be trusted."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


class _Signer:
    """HMAC-SHA256 under one key. Setting a key up costs more than signing a short message, so it is done once."""

    def __init__(self, key: bytes) -> None:
        self._keyed = hmac.new(key, digestmod="sha256")

    def mac(self, *parts: bytes | memoryview) -> bytes:
        mac = self._keyed.copy()
        for part in parts:
            mac.update(part)
        return mac.digest()


class Key:
    def __init__(self, secret: str) -> None:
        self._secret = os.fsencode(secret)
        self._derived: dict[str, bytes] = {}
        self._signers: dict[str, _Signer] = {}
        self.id = self.derive("key id")[:4]

    def derive(self, purpose: str) -> bytes:
        """Each use has a key of its own, so that bytes signed for one purpose are worthless for another."""
        if purpose not in self._derived:
            self._derived[purpose] = hmac.digest(self._secret, purpose.encode(), "sha256")
        return self._derived[purpose]

    def mac(self, purpose: str, data: bytes | memoryview) -> bytes:
        if purpose not in self._signers:
            self._signers[purpose] = _Signer(self.derive(purpose))
        return self._signers[purpose].mac(data)


class Keyring:
    """Signs with the fleet's secret. While that rotates, it accepts a second one too."""

    def __init__(self, secret: str, *accepted: str) -> None:
        self.current = Key(secret)
        self._keys = {key.id: key for key in (self.current, *map(Key, accepted))}

    @classmethod
    def from_environment(cls) -> Self:
        secrets = {"BATON_SECRET": os.environ.get("BATON_SECRET", "")}
        if accepted := os.environ.get("BATON_ACCEPTED_SECRET"):
            secrets["BATON_ACCEPTED_SECRET"] = accepted
        for name, secret in secrets.items():
            if len(secret.strip()) < MIN_SECRET_LENGTH:
                raise StartupError(
                    f"Set {name} to the fleet's secret, of {MIN_SECRET_LENGTH} characters or more. "
                    "`openssl rand -hex 32` makes one."
                )
        return cls(*(secret.strip() for secret in secrets.values()))

    def get(self, key_id: bytes) -> Key | None:
        return self._keys.get(key_id)

    def seal(self, purpose: str, payload: bytes) -> bytes:
        signed = _SEAL.pack(FORMAT_VERSION, self.current.id) + payload
        return signed + self.current.mac(purpose, signed)

    def unseal(self, purpose: str, sealed: bytes) -> tuple[Key, memoryview]:
        if len(sealed) < _SEAL.size + MAC_BYTES:
            raise SignatureError("unsigned")
        version, key_id = _SEAL.unpack_from(sealed)
        if version != FORMAT_VERSION:
            raise SignatureError("unknown format")
        if (key := self.get(key_id)) is None:
            raise SignatureError("another secret")
        signed = memoryview(sealed)[:-MAC_BYTES]
        if not hmac.compare_digest(key.mac(purpose, signed), sealed[-MAC_BYTES:]):
            raise SignatureError("altered")
        return key, signed[_SEAL.size :]


class Replies:
    """Authenticates the frames that answer one envelope. Each end has one, and they count in step.

    The key depends on the direction and on the envelope's nonce, and each MAC on its frame's place, so a frame
    cannot be reflected, moved, repeated or skipped.
    """

    def __init__(self, key: Key, nonce: bytes) -> None:
        self._signer = _Signer(key.mac("reply", nonce))
        self._num_frames = 0

    def mac(self, body: bytes | memoryview) -> bytes:
        mac = self._signer.mac(self._num_frames.to_bytes(8), body)
        self._num_frames += 1
        return mac

    def verify(self, frame: bytes) -> memoryview:
        """The body of a frame that is a body followed by its MAC."""
        body = memoryview(frame)[:-MAC_BYTES]
        if not hmac.compare_digest(self.mac(body), frame[-MAC_BYTES:]):
            raise SignatureError("altered")
        return body


def seal_envelope(keyring: Keyring, boot_id: bytes, body: bytes, nonce: bytes | None = None) -> bytes:
    """`body` for one boot of one worker, good once and for a short time."""
    address = _ADDRESS.pack(time.time() + ENVELOPE_SECONDS, nonce or os.urandom(16), boot_id)
    return keyring.seal("envelope", address + body)


def seal_question(keyring: Keyring, boot_id: bytes, body: bytes) -> tuple[bytes, Replies]:
    """An envelope, and what verifies its answers."""
    nonce = os.urandom(16)
    return seal_envelope(keyring, boot_id, body, nonce), Replies(keyring.current, nonce)


class Receiver:
    """A worker's end: opens each envelope that is addressed to this boot, once."""

    def __init__(self, keyring: Keyring) -> None:
        self.boot_id = os.urandom(16)
        self._keyring = keyring
        self._nonces: set[bytes] = set()
        self._expiries: deque[tuple[float, bytes]] = deque()

    def open(self, envelope: bytes) -> memoryview:
        return self._open(envelope)[0]

    def open_question(self, envelope: bytes) -> tuple[memoryview, Replies]:
        body, key, nonce = self._open(envelope)
        return body, Replies(key, nonce)

    def _open(self, envelope: bytes) -> tuple[memoryview, Key, bytes]:
        key, payload = self._keyring.unseal("envelope", envelope)
        expiry, nonce, boot_id = _ADDRESS.unpack_from(payload)
        now = time.time()
        if boot_id != self.boot_id:
            raise SignatureError("misaddressed")
        if not now < expiry <= now + 2 * ENVELOPE_SECONDS:
            raise SignatureError("expired")
        if nonce in self._nonces:
            raise SignatureError("replayed")
        while self._expiries and self._expiries[0][0] <= now:
            self._nonces.remove(self._expiries.popleft()[1])
        self._nonces.add(nonce)
        self._expiries.append((expiry, nonce))
        return payload[_ADDRESS.size :], key, nonce
