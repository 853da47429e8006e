"""The Helm chart, rendered without a cluster."""

import json

import yaml

from tests.cluster.tools import DEPLOY, run

CHART = DEPLOY / "helm"
ALERTS = DEPLOY / "monitoring" / "alerts.yaml"

EVERY_OPTION = {
    "flags": ["--revision=main"],
    "huggingFaceSecret": "hub",
    "cache": {"persistentVolumeClaim": {"claimName": "models"}},
    "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
    "volumes": [{"name": "keys", "secret": {"secretName": "tenants"}}],
    "volumeMounts": [{"name": "keys", "mountPath": "/keys"}],
    "imagePullSecrets": [{"name": "images"}],
    "router": {"flags": ["--api-keys-file=/keys/tenants"], "nodeSelector": {"pool": "cpu"}},
    "worker": {"tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}]},
    "ingress": {"host": "llm.example.com", "className": "nginx", "tlsSecret": "llm", "annotations": {"a": "b"}},
    "monitoring": {"enabled": True, "labels": {"release": "prometheus"}, "rules": ALERTS.read_text()},
    "autoscaling": {"prometheus": "http://prometheus.monitoring:9090"},
}


def as_arguments(values):
    return ["--set-json", ",".join(f"{key}={json.dumps(value)}" for key, value in ({"model": "a/b"} | values).items())]


def render(**values):
    """The objects of a release named baton, by kind and name."""
    objects = yaml.safe_load_all(run("helm", "template", "baton", CHART, *as_arguments(values)))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects if each}


def pod_of(objects, component):
    return objects["Deployment", f"baton-{component}"]["spec"]["template"]


def container_of(objects, component):
    (container,) = pod_of(objects, component)["spec"]["containers"]
    return container
