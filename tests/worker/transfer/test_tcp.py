"""A transfer that goes wrong ends early. It never delivers a wrong byte."""

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from baton_shared.wire.messages import CacheFormat, Pull, Source
from baton_shared.wire.signing import Keyring, Receiver
from baton_worker.transfer.tcp import Peers

BLOCKS = [b"first" * 100, b"second" * 100, b"third" * 100]
DAMAGE = {
    "none": (lambda frames: [*frames, bytes(4)], 3),
    "a flipped bit": (lambda frames: [frames[0], frames[1].replace(b"second", b"sebond", 1), frames[2]], 1),
    "swapped blocks": (lambda frames: [frames[0], frames[2], frames[1]], 1),
    "cut off": (lambda frames: [*frames[:2], frames[2][:-1]], 2),
    "a huge length": (lambda frames: [b"\xff" * 4], 0),
}


@pytest.mark.parametrize(("damage", "num_whole"), DAMAGE.values(), ids=DAMAGE)
async def test_only_the_blocks_before_the_damage_arrive(damage, num_whole):
    keyring = Keyring("the secret of this fleet")
    receiver = Receiver(keyring)

    async def give(request):
        _, replies = receiver.open_question(await request.read())
        frames = [(len(block) + 32).to_bytes(4) + block + replies.mac(block) for block in BLOCKS]
        return web.Response(body=b"".join(damage(frames)))

    app = web.Application()
    app.router.add_post("/blocks", give)
    async with Server(app) as server, aiohttp.ClientSession() as session:
        source = Source(f"http://{server.host}:{server.port}", receiver.boot_id)
        blocks = Peers(session, keyring).request(source, Pull(CacheFormat("w", "float32", 64, ()), []))
        assert [bytes(block) async for block in blocks] == BLOCKS[:num_whole]
