import pytest

from baton_deploy.cli.main import parse
from baton_shared.errors import StartupError

FILE = """\
# A fleet
model = "m"
port = 9000
max-model-len = 4096
memory_fraction = 0.5
simulate = true
admin-key = "root"
api-key = ["a,b", "c"]

[default-chat-template-kwargs]
enable_thinking = false
date_string = 2026-01-02
"""


@pytest.fixture
def values_of(tmp_path):
    def read(line, text=FILE, **variables):
        path = tmp_path / "baton.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return parse(line.split(), {"BATON_CONFIG": str(path)} | variables)[1]

    return read


@pytest.mark.parametrize("text", [FILE, "\ufeff" + FILE.replace("\n", "\r\n")], ids=["clean", "BOM and CRLF"])
def test_every_kind_of_setting_comes_from_the_file(values_of, text):
    assert values_of("up", text) == {
        "model": "m",
        "port": 9000,
        "max_model_len": 4096,
        "memory_fraction": 0.5,
        "simulate": True,
        "admin_key": "root",
        "api_key": ("a,b", "c"),
        "default_chat_template_kwargs": {"enable_thinking": False, "date_string": "2026-01-02"},
    }


def test_flags_beat_variables_which_beat_the_file(values_of):
    assert values_of("router --port 1", BATON_PORT="2")["port"] == 1
    assert values_of("router", BATON_PORT="2")["port"] == 2
    assert values_of("router", BATON_PORT="")["port"] == 9000
    assert values_of("worker other --no-simulate").items() >= {"model": "other", "simulate": False}.items()


def test_each_command_takes_its_own_part_of_a_fleets_file(values_of):
    assert values_of("status") == {"admin_key": "root"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max-model-length = 1", "unknown key 'max-model-length'. The nearest is max-model-len"),
        ('BATON_API_KEY = "hunter2"', "The nearest is api-key"),
        ('secret = "hunter2"', "unknown key 'secret'"),
        ("[router]\nport = 1", "has no sections"),
        ("port = true", "port in .*baton.toml must be a whole number"),
        ("memory-fraction = nan", "must be a number, above 0"),
        ('api-key = ["hunter2", 1]', "api-key in .* must be text"),
        ('admin-key = ""', "has an empty value"),
        ("max-running = 1\nmax_running = 2", "sets max_running twice"),
        ("port = 1\nadmin-key = hunter2", r"not valid TOML.*line 2"),
        ("port = " + "[" * 5000, "not valid TOML"),
        ("port = 1".encode("utf-16"), "Save it as UTF-8"),
    ],
    ids=lambda text: str(text)[:30],
)
def test_a_bad_file_is_refused_without_its_values(values_of, text, message):
    with pytest.raises(StartupError, match=message) as refused:
        values_of("up m", text)
    assert "hunter2" not in str(refused.value)


def test_a_missing_file_is_refused(values_of, tmp_path):
    with pytest.raises(StartupError, match=r"absent\.toml cannot be read: No such file"):
        values_of(f"up --config {tmp_path}/absent.toml")
