import json
import os
import pty
import shutil
import signal
import socket
import stat
import subprocess
from pathlib import Path

import psutil
import pytest
import redis

from tests.deploy.hub import TOKEN
from tests.deploy.launches import BATON, SIMULATED, environment, is_running, launched, post, refusal
from tests.fleet import SECRET, eventually

KEY = "a-key-for-one-tenant"


def up(folder, model, *flags, **options):
    return launched(folder, "up", model, "--port", 0, *flags, **options)


def chat(model, **fields):
    return {"model": str(model), "messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True} | fields


def socket_of(fleet):
    return Path(fleet.wait_for(r"unix://(\S+\.sock)")[1])


def test_a_fleet_serves_its_curl_line_keeps_its_secrets_and_stops_on_ctrl_c(tmp_path, tiny_model):
    flags = ["--api-key", KEY, "--served-model-name", "it's tiny", *SIMULATED]
    with up(tmp_path, tiny_model, *flags, variables={"BATON_SECRET": SECRET}) as fleet:
        assert fleet.run_curl_line({"BATON_API_KEY": KEY})["choices"][0]["message"]["role"] == "assistant"

        children, redis_socket = fleet.children(), socket_of(fleet)
        visible = fleet.output + " ".join(word for child in children for word in child.cmdline())
        assert KEY not in visible and SECRET not in visible
        assert stat.S_IMODE(redis_socket.parent.stat().st_mode) == 0o700
        with redis.Redis(unix_socket_path=str(redis_socket)) as client:
            assert psutil.Process(client.info()["process_id"]).net_connections("inet") == []

        fleet.process.send_signal(signal.SIGINT)
        assert fleet.process.wait() == 0
        assert not any(map(is_running, children)) and not redis_socket.parent.exists()
        assert "Traceback" not in fleet.output


def test_its_own_user_can_operate_a_fleet_that_was_given_no_admin_key(tmp_path, tiny_model):
    mine, others = ({"XDG_STATE_HOME": str(tmp_path / user)} for user in ("mine", "others"))
    with up(tmp_path, tiny_model, "--api-key", KEY, "--context", 0, *SIMULATED, variables=mine) as fleet:
        for url in (fleet.url, fleet.url.replace("127.0.0.1", "localhost") + "/v1"):
            assert b"generation-1" in subprocess.check_output([*BATON, "status", "--url", url], env=environment(mine))
        assert "--admin-key" in refusal("status", "--url", fleet.url, variables=others)
        (saved,) = (tmp_path / "mine/baton").iterdir()
        assert stat.S_IMODE(saved.stat().st_mode) == 0o600 and saved.read_text() not in fleet.output
        fleet.process.send_signal(signal.SIGINT)
        assert fleet.process.wait() == 0 and not saved.exists()


def test_a_crashed_child_is_restarted_and_sigterm_lets_a_stream_finish(tmp_path, tiny_model):
    with up(tmp_path, tiny_model, *SIMULATED, "--step-ms", 10) as fleet:
        url = fleet.url
        crashed = fleet.child("generation-1")
        crashed.kill()
        fleet.wait_for(r"(?s)generation-1 was killed.*generation-1 is ready")
        assert fleet.child("generation-1") != crashed

        children = fleet.children()
        body = chat(tiny_model, max_tokens=100, stream=True, stream_options={"include_usage": True})
        with post(f"{url}/v1/chat/completions", body) as stream:
            stream.readline()
            fleet.process.terminate()
            *_, usage, done = stream.read().strip().split(b"\n\n")
        assert done == b"data: [DONE]"
        assert json.loads(usage.removeprefix(b"data: "))["usage"]["completion_tokens"] == 100
        assert fleet.process.wait() == 0
        assert not any(map(is_running, children))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT], ids=lambda how: how.name)
def test_a_supervisor_stopped_in_mid_launch_leaves_nothing(tmp_path, tiny_model, how):
    with up(tmp_path, tiny_model, *SIMULATED) as fleet:
        redis_socket = socket_of(fleet)
        eventually(lambda: len(fleet.children()) >= 5)
        children = fleet.children()
        fleet.child("generation-1").suspend()  # a child that answers to no polite signal
        fleet.process.send_signal(how)
        eventually(lambda: not any(map(is_running, children)) and not redis_socket.parent.exists())
        fleet.process.wait()
        assert "Traceback" not in fleet.output


def test_closing_the_terminal_leaves_nothing(tiny_model):
    terminal, device = pty.openpty()
    takes_terminal = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    command = [BATON[0], "-c", takes_terminal, *BATON, "up", tiny_model, "--port", "0", *SIMULATED]
    with subprocess.Popen(command, stdin=device, env=environment()) as process:
        try:
            supervisor = psutil.Process(process.pid)
            eventually(lambda: len(supervisor.children()) == 5)
            everyone = [supervisor, *supervisor.children()]
            os.close(device)
            os.close(terminal)
            eventually(lambda: not any(map(is_running, everyone)))
        finally:
            process.kill()


def test_an_unsplit_fleet_uses_a_given_redis_and_leaves_it_running(tmp_path, tiny_model, fleet):
    fleet.redis.start()
    with up(tmp_path, tiny_model, "--redis", fleet.redis.url, "--context", 0, "--name", "left", *SIMULATED) as launch:
        with post(f"{launch.url}/v1/chat/completions", chat(tiny_model, max_tokens=4)) as reply:
            assert reply.headers["x-baton-context-worker"] == "left-generation-1"
            assert reply.headers["x-baton-generation-worker"] == "left-generation-1"
        assert redis.Redis.from_url(fleet.redis.url).dbsize()
        launch.process.send_signal(signal.SIGINT)
        launch.process.wait()
    assert redis.Redis.from_url(fleet.redis.url).ping()


def test_the_embedded_server_stands_in_for_redis_and_a_base_model_gets_a_completion(tmp_path, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "base")
    (model / "chat_template.jinja").unlink()
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "rm").symlink_to(shutil.which("rm"))
    with up(tmp_path, model, "--context", 0, *SIMULATED, variables={"PATH": str(tmp_path / "bin")}) as fleet:
        assert fleet.run_curl_line()["object"] == "text_completion"
        assert fleet.child("valkey-server")


def test_a_taken_port_is_refused(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in refusal("up", tiny_model, "--port", port)


def test_a_refusal_by_every_worker_is_shown_once(tiny_model):
    assert "--max-model-len" in refusal("up", tiny_model, "--port", 0, *SIMULATED, "--max-model-len", 10**6)


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        (["open/typo"], {}, "neither a folder nor a model"),
        (["gated/tiny"], {}, "is gated"),
        (["open/tiny", "--revision", "v2"], {}, "no revision 'v2'"),
        (["open/tiny"], {"HF_HUB_OFFLINE": "1"}, "not in the local cache"),
    ],
)
def test_a_model_that_cannot_be_fetched_is_refused(hub, tiny_model, words, variables, message):
    hub.models = {"open/tiny": tiny_model, "gated/tiny": tiny_model}
    assert message in refusal("up", *words, "--port", 0, variables=hub.variables | variables)


@pytest.mark.slow
def test_an_unservable_checkpoint_is_refused_before_its_weights_download(hub, tiny_model, tmp_path):
    folder = hub.models["open/quantized"] = shutil.copytree(tiny_model, tmp_path / "quantized")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "awq"}}))
    assert "quantized (awq)" in refusal("up", "open/quantized", "--port", 0, variables=hub.variables)
    assert "config.json" in hub.downloads and "model.safetensors" not in hub.downloads


@pytest.mark.slow
def test_a_model_is_downloaded_once_with_progress_and_then_served_offline(hub, tiny_model, tmp_path):
    hub.models["gated/tiny"] = tiny_model
    with up(tmp_path, "gated/tiny", variables=hub.variables | {"HF_TOKEN": TOKEN}) as fleet:
        assert fleet.run_curl_line()["usage"]["completion_tokens"]
        assert "100%" in fleet.output and "Loading the weights" in fleet.output
    with up(tmp_path, "gated/tiny", "--context", 0, variables=hub.variables | {"HF_HUB_OFFLINE": "1"}) as fleet:
        assert fleet.run_curl_line()["usage"]["completion_tokens"]
    assert sorted(hub.downloads) == sorted(path.name for path in tiny_model.iterdir())


@pytest.mark.slow
def test_the_public_port_can_speak_tls(tmp_path, tiny_model):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    subject = ["-subj", "/CN=baton", "-addext", "subjectAltName=IP:127.0.0.1"]
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, "-out", cert, "-keyout", key]
    subprocess.run(make, check=True)
    with up(tmp_path, tiny_model, "--context", 0, "--tls-cert", cert, "--tls-key", key, *SIMULATED) as fleet:
        assert fleet.url.startswith("https://")
        assert fleet.run_curl_line({"CURL_CA_BUNDLE": str(cert)})["usage"]["completion_tokens"]
