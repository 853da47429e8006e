"""The chart against a real API server. No kubelet runs, so no pod starts."""

import json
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
        yield cluster


def test_every_object_is_accepted_and_every_pod_meets_the_restricted_standard(cluster):
    for kind, api_version in OPERATORS_KINDS.items():
        cluster.add_kind(kind, api_version)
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
    assert len(set(made.values())) == 4
    secret = upgrade(2)
    assert secret["data"] == made
    secret["data"] |= {"secret": b64encode(b"the next secret of the fleet").decode(), "accepted-secret": made["secret"]}
    cluster.call(path, secret, "PUT")
    assert upgrade(3)["data"] == secret["data"]
