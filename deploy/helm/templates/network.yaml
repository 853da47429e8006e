{{- if .Values.networkPolicy.enabled }}
{{- $members := include "baton.selector" (list . "router" "context" "generation") }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "baton.metadata" (list . "relay") | nindent 2 }}
spec:
  podSelector: {{- include "baton.selector" (list . "context" "generation") | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      from:
        - podSelector: {{- $members | nindent 12 }}
        {{- if .Values.monitoring.enabled }}
        {{- toYaml .Values.monitoring.scrapers | nindent 8 }}
        {{- end }}
{{- if not .Values.redis.urlSecret }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "baton.metadata" (list . "redis") | nindent 2 }}
spec:
  podSelector: {{- include "baton.selector" (list . "redis") | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379}]
      from:
        - podSelector: {{- $members | nindent 12 }}
{{- end }}
{{- end }}
