apiVersion: v2
name: baton
description: "An LLM serving system: a stateless router, context and generation workers, one shared KV cache."
version: 0.1.0
appVersion: 0.1.0.dev0
kubeVersion: ">=1.30.0-0" # for the sleep before a router stops
