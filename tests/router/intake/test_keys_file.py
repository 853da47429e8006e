import base64
import random
import uuid

import pytest

from baton_router.intake.tenants import Tenants
from baton_router.settings import RouterSettings
from baton_shared.errors import StartupError

KEY = "sk-4f1c0d9a7be2"


def tenants_of(folder, text):
    (folder / "keys").write_bytes(text.encode())
    return Tenants(RouterSettings(model="m", api_keys_file=str(folder / "keys")))


@pytest.mark.parametrize(
    "line",
    [
        "tenant key",
        "Tenant API_KEY",
        "Production environments",
        "Updated 2026-01-04.10-30",
        "------ ---------------",
        "globex #revoked-in-2026",
        "globex <paste-32-characters-here>",
        "globex ${GLOBEX_KEY_2026}",
        "globex YourApiKeyGoesHere",
        "globex sk-xxxxxxxxxxxxx1",
        "globex 1.23457E+15",
        "sk-90b37ce5a611 globex",
        "sk-90b37ce5a611 research-team-2",
        'globex "sk-90b37ce5a611"',
        "\ufeffacme sk-90b37ce5a611",
        "globex, sk-90b37ce5a611",
        "globex sk-90b37ce5a611\u200b",
    ],
)
def test_a_slip_makes_no_key_and_its_line_is_named_but_not_quoted(tmp_path, line):
    with pytest.raises(StartupError, match="line 3: ") as refusal:
        tenants_of(tmp_path, f"# tenant key\f\r\nacme {KEY}\r\n{line}\r\n")
    assert "90b37ce5a611" not in str(refusal.value)


def test_keys_from_the_usual_generators_are_taken(tmp_path):
    draw = random.Random(0).randbytes
    makers = (bytes.hex, lambda data: base64.b64encode(data).decode(), lambda data: str(uuid.UUID(bytes=data)))
    keys = [make(draw(16)) for make in makers for _ in range(300)]
    tenants = tenants_of(tmp_path, "".join(f"team-{number}\t{key}\n" for number, key in enumerate(keys)))
    assert [tenants.resolve(key) for key in keys] == [f"team-{number}" for number in range(len(keys))]
