import hashlib
import hmac
import time

import pytest

from baton_shared.errors import StartupError
from baton_shared.wire.signing import (
    ENVELOPE_SECONDS,
    Keyring,
    Receiver,
    SignatureError,
    seal_envelope,
    seal_question,
)

KEYRING = Keyring("the secret of this fleet")


def test_an_envelope_is_signed_whole_with_hmac_sha256():
    envelope = seal_envelope(KEYRING, bytes(16), b"body")
    key = hmac.new(b"the secret of this fleet", b"envelope", hashlib.sha256).digest()
    assert envelope[-32:] == hmac.new(key, envelope[:-32], hashlib.sha256).digest()


def test_no_byte_of_an_envelope_can_be_changed_or_cut():
    receiver = Receiver(KEYRING)
    envelope = seal_envelope(KEYRING, receiver.boot_id, b"body")
    for index in range(len(envelope)):
        for damaged in (envelope[:index], envelope[:index] + bytes([envelope[index] ^ 1]) + envelope[index + 1 :]):
            with pytest.raises(SignatureError):
                receiver.open(damaged)
    assert receiver.open(envelope) == b"body"


def test_bytes_signed_for_one_purpose_are_refused_for_another():
    with pytest.raises(SignatureError):
        KEYRING.unseal("envelope", KEYRING.seal("registration", b"x"))


def test_nonces_are_kept_only_until_their_envelopes_expire(monkeypatch):
    receiver = Receiver(KEYRING)
    first = seal_envelope(KEYRING, receiver.boot_id, b"")
    receiver.open(first)
    later = time.time() + ENVELOPE_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    receiver.open(seal_envelope(KEYRING, receiver.boot_id, b""))
    assert len(receiver._nonces) == 1
    with pytest.raises(SignatureError, match="expired"):
        receiver.open(first)


def test_reply_frames_cannot_be_skipped_repeated_or_moved_to_another_question():
    receiver = Receiver(KEYRING)

    def conversation():
        envelope, verifier = seal_question(KEYRING, receiver.boot_id, b"?")
        _, signer = receiver.open_question(envelope)
        return verifier, [body + signer.mac(body) for body in (b"one", b"two")]

    verifier, frames = conversation()
    assert [verifier.verify(frame) for frame in frames] == [b"one", b"two"]
    for wrong in (lambda own: own[1:], lambda own: [own[0], own[0]], lambda own: frames[:1]):
        verifier, own = conversation()
        with pytest.raises(SignatureError):
            list(map(verifier.verify, wrong(own)))


def test_a_second_secret_is_accepted_while_the_first_signs():
    old, new = "the old secret of it", "the new secret of it"
    receiver = Receiver(Keyring(old, new))
    envelope, verifier = seal_question(Keyring(new), receiver.boot_id, b"?")
    assert verifier.verify(b"!" + receiver.open_question(envelope)[1].mac(b"!")) == b"!"


@pytest.mark.parametrize("secret", ["", "short", " " * 40])
def test_there_is_no_default_or_weak_secret(monkeypatch, secret):
    monkeypatch.setenv("BATON_SECRET", secret)
    with pytest.raises(StartupError, match="BATON_SECRET"):
        Keyring.from_environment()


def test_a_secret_read_from_a_file_may_end_in_a_newline(monkeypatch):
    monkeypatch.setenv("BATON_SECRET", "the secret of this fleet\r\n")
    assert Keyring.from_environment().current.id == KEYRING.current.id
