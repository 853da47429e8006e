"""The chart against a real API server. No kubelet runs, so no pod starts."""

import json
import shutil
import ssl
from base64 import b64encode

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.cluster.chart import CHART, EVERY_OPTION, as_arguments
from tests.cluster.tools import fetch, needs, run, running
from tests.fleet import eventually, free_port

pytestmark = [pytest.mark.slow, needs("helm", "kube-apiserver", "etcd")]

TOKEN = "a-token-for-tests-only"
AUTOSCALING = {name: EVERY_OPTION[name] for name in ("monitoring", "autoscaling")}
OPERATORS_KINDS = {
    "ScaledObject": "keda.sh/v1alpha1",
    "PodMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
}


class Cluster:
    def __init__(self, port, certificate):
        self._url, self._certificate = f"https://127.0.0.1:{port}", certificate

    def call(self, path, body=None, method=None):
        headers = {"Authorization": f"Bearer {TOKEN}"}
        tls = ssl.create_default_context(cafile=self._certificate)
        with fetch(self._url + path, body and json.dumps(body).encode(), headers, tls, method) as reply:
            return json.load(reply)

    def helm(self, *words):
        variables = {"APISERVER": self._url, "TOKEN": TOKEN, "CAFILE": str(self._certificate)}
        variables = {f"HELM_KUBE{name}": value for name, value in variables.items()}
        return run("helm", *words, variables=variables | {"HOME": str(self._certificate.parent)})

    def add_namespace(self, name):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.call("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})

    def add_kind(self, kind, api_version):
        """In place of an operator's definition: it takes any fields."""
        (group, version), plural = api_version.split("/"), f"{kind.lower()}s"
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        }
        definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        self.call("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        eventually(lambda: self.call(f"/apis/{api_version}/{plural}"))


class Release:
    """In a namespace of its own. `flags` go to every Helm command."""

    def __init__(self, cluster, namespace, *flags):
        self._cluster, self._flags = cluster, (f"--namespace={namespace}", *flags)
        self._deployments = f"/apis/apps/v1/namespaces/{namespace}/deployments"
        cluster.add_namespace(namespace)

    def upgrade(self, *flags, chart=CHART, **values):
        self._cluster.helm("upgrade", "--install", "baton", chart, *self._flags, *flags, *as_arguments(values))

    def replicas(self, component):
        return self._cluster.call(f"{self._deployments}/baton-{component}")["spec"]["replicas"]

    def scale(self, component, replicas):
        """As `kubectl scale` and an autoscaler do."""
        path = f"{self._deployments}/baton-{component}/scale"
        self._cluster.call(path, self._cluster.call(path) | {"spec": {"replicas": replicas}}, "PUT")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("kubernetes"), free_port()
    store, peer = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
    key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )
    (folder / "key").write_bytes(key)
    (folder / "tokens").write_text(f"{TOKEN},admin,1,system:masters\n")
    etcd = [
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    ]
    server = [
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder / 'tokens'}",
        f"--service-account-key-file={folder / 'key'}",
        f"--service-account-signing-key-file={folder / 'key'}",
        "--service-account-issuer=tests",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--disable-admission-plugins=ServiceAccount",  # no controller runs to make the accounts
    ]
    with running(folder / "etcd.log", "etcd", *etcd), running(folder / "server.log", "kube-apiserver", *server):
        cluster = Cluster(port, folder / "apiserver.crt")
        eventually((folder / "apiserver.key").exists)
        eventually(lambda: cluster.call("/api/v1/namespaces/default/services/kubernetes"))
        for kind, api_version in OPERATORS_KINDS.items():
            cluster.add_kind(kind, api_version)
        yield cluster


def test_every_object_is_accepted_and_every_pod_meets_the_restricted_standard(cluster):
    cluster.add_namespace("full")
    release = "the-longest-name-that-helm-allows-for-any-release-123"
    cluster.helm("install", release, CHART, "--namespace=full", *as_arguments(EVERY_OPTION))
    deployments = cluster.call("/apis/apps/v1/namespaces/full/deployments")["items"]
    assert len(deployments) == 4
    for deployment in deployments:
        pod = deployment["spec"]["template"]
        pod["metadata"]["name"] = deployment["metadata"]["name"]
        assert cluster.call("/api/v1/namespaces/full/pods", pod)["status"]["phase"] == "Pending"
    assert len(cluster.call("/apis/keda.sh/v1alpha1/namespaces/full/scaledobjects")["items"]) == 2


def test_secrets_survive_an_upgrade_even_in_the_middle_of_a_rotation(cluster):
    cluster.add_namespace("kept")
    path = "/api/v1/namespaces/kept/secrets/baton"

    def upgrade(num_routers):
        values = as_arguments({"router": {"replicas": num_routers}})
        cluster.helm("upgrade", "--install", "baton", CHART, "--namespace=kept", *values)
        router = cluster.call("/apis/apps/v1/namespaces/kept/deployments/baton-router")
        assert router["spec"]["replicas"] == num_routers
        return cluster.call(path)

    made = upgrade(1)["data"]
    assert len(set(made.values())) == 5
    secret = upgrade(2)
    assert secret["data"] == made
    secret["data"] |= {"secret": b64encode(b"the next secret of the fleet").decode(), "accepted-secret": made["secret"]}
    cluster.call(path, secret, "PUT")
    assert upgrade(3)["data"] == secret["data"]


@pytest.mark.parametrize("server_side", ["true", "false"])  # as Helm 4 and Helm 3 apply a chart
def test_autoscaling_starts_from_the_running_count_and_upgrades_keep_its_count(cluster, server_side):
    release = Release(cluster, f"autoscaled-{server_side}", f"--server-side={server_side}")
    release.upgrade(generation={"replicas": 3})
    for _ in range(2):
        release.upgrade(generation={"replicas": 3}, **AUTOSCALING)
        assert release.replicas("generation") == 3
    for count in (6, 4):
        release.scale("generation", count)
        release.upgrade(generation={"replicas": 3}, **AUTOSCALING)
        assert release.replicas("generation") == count
    if server_side == "true":  # The release states no count any more, so a rollback cannot conflict with the scaler.
        release.scale("generation", 5)
        cluster.helm("rollback", "baton", "--namespace=autoscaled-true")
        assert release.replicas("generation") == 5


def test_a_count_that_was_set_by_hand_lasts_until_the_value_changes(cluster):
    release = Release(cluster, "by-hand")
    release.upgrade()
    for component, count in (("router", 4), ("context", 0), ("generation", 5)):
        release.scale(component, count)
    for seconds in (60, 90):
        release.upgrade(drainSeconds=seconds)
        assert [release.replicas(component) for component in ("router", "context", "generation")] == [4, 0, 5]
    release.upgrade("--force-conflicts", generation={"replicas": 2})
    assert [release.replicas(component) for component in ("router", "context", "generation")] == [4, 0, 2]


def test_a_release_that_recorded_no_counts_upgrades_without_losing_replicas(cluster, tmp_path):
    earlier = shutil.copytree(CHART, tmp_path / "chart")
    (earlier / "templates" / "_replicas.tpl").write_text(
        '{{ define "baton.replicasAnnotation" }}{{ end }}{{ define "baton.replicas" }}replicas: 3{{ end }}'
    )
    release = Release(cluster, "earlier")
    release.upgrade(chart=earlier)
    release.scale("generation", 5)
    release.upgrade(router={"replicas": 4}, worker={"replicas": 3})
    assert [release.replicas(component) for component in ("router", "context", "generation")] == [4, 3, 5]


def test_prometheus_gets_the_metrics_key_of_your_own_secret_once_it_has_one(cluster):
    release, secrets = Release(cluster, "scraped"), "/api/v1/namespaces/scraped/secrets"
    secret = cluster.call(secrets, {"metadata": {"name": "mine"}})
    for key in ("admin-key", "metrics-key"):
        secret = cluster.call(f"{secrets}/mine", secret | {"stringData": {key: key}}, "PUT")
        release.upgrade(existingSecret="mine", monitoring={"enabled": True})
        monitor = cluster.call("/apis/monitoring.coreos.com/v1/namespaces/scraped/podmonitors/baton")
        assert monitor["spec"]["podMetricsEndpoints"][0]["authorization"]["credentials"] == {"name": "mine", "key": key}
