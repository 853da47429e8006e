"""The very commands and variables of the chart and the compose file, each on a host of its own, without the images."""

import json
import math
import re
import sys
from base64 import b64decode
from contextlib import ExitStack, contextmanager
from urllib.error import HTTPError

import pytest

from baton_deploy.up.private_redis import find_server
from tests.cluster.chart import container_of, render
from tests.cluster.tools import DEPLOY, fetch, needs, run, running
from tests.fleet import SECRET, eventually
from tests.hosts import Hosts, can_make_namespaces

pytestmark = pytest.mark.slow
needs_namespaces = pytest.mark.skipif(not can_make_namespaces(), reason="needs root and iproute2")

COMPOSE_VARIABLES = {"BATON_MODEL": "a/b", "BATON_SECRET": SECRET, "BATON_API_KEY": "a-key"}


@contextmanager
def containers(hosts, folder, redis_name, commands):
    """Runs each host's words and variables, where `redis_name` resolves to the host named redis."""
    names = folder / "hosts"
    names.write_text(f"127.0.0.1 localhost\n{hosts.addresses['redis']} {redis_name}\n")
    with_names = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', names]  # `ip netns exec` keeps it private
    with ExitStack() as stack, hosts.entered("client"):
        processes = {}
        for host, (words, variables) in commands.items():
            program = [find_server(), *words[1:]] if host == "redis" else [sys.executable, "-m", "baton_deploy", *words]
            process = running(folder / f"{host}.log", *hosts.prefix(host), *with_names, *program, variables=variables)
            processes[host] = stack.enter_context(process)
        yield processes


def as_kubelet_would(container, name, address, secret):
    """A container's words and variables."""
    variables = {}

    def expand(text):
        return re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], text)

    for each in container["env"]:
        match each.get("valueFrom"):
            case None:
                variables[each["name"]] = expand(each["value"])
            case {"fieldRef": {"fieldPath": path}}:
                variables[each["name"]] = {"metadata.name": name, "status.podIP": address}[path]
            case {"resourceFieldRef": {"resource": "requests.cpu"}}:
                variables[each["name"]] = str(math.ceil(container["resources"]["requests"]["cpu"]))
            case source if source["secretKeyRef"]["key"] in secret or not source["secretKeyRef"].get("optional"):
                variables[each["name"]] = secret[source["secretKeyRef"]["key"]]
    return [expand(word) for word in (*container.get("command", ()), *container.get("args", ()))], variables


def compose_services(variables, *overlays):
    files = [f"--file={DEPLOY / name}" for name in ("compose.yaml", *overlays)]
    return json.loads(run("docker-compose", *files, "config", "--format=json", variables=variables))["services"]


def wait_for_workers(url, admin_key, number):
    def are_ready():
        workers = json.load(fetch(f"{url}/admin/fleet", headers={"x-api-key": admin_key}))["workers"]
        return [worker["state"] for worker in workers] == ["ready"] * number

    eventually(are_ready)


def chat(url, model, key, **fields):
    body = {"model": str(model), "messages": [{"role": "user", "content": "Hello. " * 60}], "ignore_eos": True}
    return fetch(f"{url}/v1/chat/completions", json.dumps(body | fields).encode(), {"x-api-key": key})


@needs("helm")
@needs_namespaces
def test_the_chart_s_pods_serve_a_chat_and_drain(tiny_model, tmp_path):
    objects = render(model=str(tiny_model), worker={"flags": ["--simulate"], "gpus": 0})
    secret = {key: b64decode(value).decode() for key, value in objects["Secret", "baton"]["data"].items()}
    pods = {component: container_of(objects, component) for component in ("redis", "router", "context", "generation")}
    assert ("Service", "baton-redis") in objects
    with Hosts([*pods, "client"]) as hosts:
        commands = {name: as_kubelet_would(pods[name], name, hosts.addresses[name], secret) for name in pods}
        urls = {name: f"http://{hosts.addresses[name]}:{pods[name]['ports'][0]['containerPort']}" for name in pods}
        with containers(hosts, tmp_path, "baton-redis", commands) as processes:
            wait_for_workers(urls["router"], secret["admin-key"], 2)
            for name in ("router", "context", "generation"):
                for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
                    assert fetch(urls[name] + pods[name][probe]["httpGet"]["path"]).status == 200
            with pytest.raises(HTTPError, match="401"):
                chat(urls["router"], tiny_model, "another key")

            reply = chat(urls["router"], tiny_model, secret["api-key"], max_tokens=5)
            assert json.load(reply)["usage"]["completion_tokens"] == 5
            for role in ("context", "generation"):
                assert reply.headers[f"x-baton-{role}-worker"] == role
            metrics = fetch(f"{urls['generation']}/metrics").read().decode()
            assert re.search(r"(?m)^baton_worker_pulled_blocks_total [1-9]", metrics)

            stream = chat(urls["router"], tiny_model, secret["api-key"], max_tokens=200, stream=True)
            for name in ("router", "generation"):
                processes[name].terminate()
            events = stream.read()
            assert b'"finish_reason":"length"' in events and events.endswith(b"data: [DONE]\n\n")
            assert [processes[name].wait() for name in ("router", "generation")] == [0, 0]


@needs("docker-compose")
@needs_namespaces
def test_compose_s_replicas_each_advertise_their_own_address(tiny_model, tmp_path):
    keys = {"BATON_ADMIN_KEY": "admin", "BATON_METRICS_KEY": "scraper"}
    services = compose_services(COMPOSE_VARIABLES | {"BATON_MODEL": str(tiny_model)} | keys)
    services["replica"] = services["generation"]
    commands = {}
    for name, service in services.items():
        variables = {key: value for key, value in service.get("environment", {}).items() if value is not None}
        commands[name] = service["command"], variables | {"BATON_SIMULATE": "true"}
    with Hosts([*services, "client"]) as hosts, containers(hosts, tmp_path, "redis", commands):
        url = f"http://{hosts.addresses['router']}:{services['router']['ports'][0]['target']}"
        wait_for_workers(url, "admin", 3)
        assert json.load(chat(url, tiny_model, "a-key", max_tokens=5))["usage"]["completion_tokens"] == 5
        assert fetch(f"{url}/metrics", headers={"x-api-key": "scraper"}).status == 200
        for name in ("router", "replica"):
            run(*hosts.prefix(name), sys.executable, *services[name]["healthcheck"]["test"][2:])


@needs("docker-compose")
def test_compose_publishes_only_the_router_and_only_on_loopback():
    services = compose_services(COMPOSE_VARIABLES, "compose.gpu.yaml")
    published = [(name, port["host_ip"]) for name, service in services.items() for port in service.get("ports", ())]
    assert published == [("router", "127.0.0.1")]
    for role in ("context", "generation"):
        assert services[role]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
        assert services[role]["environment"]["BATON_SECRET"] == SECRET


@needs("docker-compose")
@pytest.mark.parametrize("name", COMPOSE_VARIABLES)
def test_compose_has_no_default_model_secret_or_key(name):
    with pytest.raises(RuntimeError, match=name):
        compose_services(COMPOSE_VARIABLES | {name: ""})


def test_the_worker_s_image_looks_for_the_driver_where_gke_mounts_it():
    _, stage = (DEPLOY / "Dockerfile").read_text().split(" AS worker\n")
    assert re.search(r"(?m)^ENV .*\bLD_LIBRARY_PATH=/usr/local/nvidia/lib64\b", stage)
