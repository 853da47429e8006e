{{- define "baton.monitoringMetadata" -}}
name: {{ include "baton.name" . }}
labels: {{ merge (include "baton.labels" . | fromYaml) .Values.monitoring.labels | toJson }}
{{- end }}

{{- /* Prometheus gets the key that opens only the metrics, unless the operator's own Secret lacks one. */}}
{{- define "baton.scrapeKey" -}}
{{- $key := "metrics-key" }}
{{- with .Values.existingSecret }}
{{- if not (dig "data" $key "" (lookup "v1" "Secret" $.Release.Namespace .)) }}
{{- $key = "admin-key" }}
{{- end }}
{{- end }}
{{- $key }}
{{- end }}

{{- if .Values.monitoring.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "baton.monitoringMetadata" . | nindent 2 }}
spec:
  selector: {{- include "baton.selector" (list . "router" "context" "generation") | nindent 4 }}
  podMetricsEndpoints:
    {{- range $container := list "router" "worker" }}
    - port: http
      interval: 10s
      {{- if eq $container "router" }}
      authorization:
        credentials: {name: {{ include "baton.secret" $ | quote }}, key: {{ include "baton.scrapeKey" $ }}}
      {{- end }}
      relabelings:
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_container_name], regex: {{ $container }}}
        - {action: replace, targetLabel: job, replacement: {{ include "baton.job" $ }}}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
        - {action: replace, targetLabel: role, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]}
    {{- end }}
{{- with .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "baton.monitoringMetadata" $ | nindent 2 }}
spec: {{- nindent 2 . }}
{{- end }}
{{- else if or .Values.monitoring.rules .Values.autoscaling.prometheus }}
{{- fail "Alert rules and autoscaling need the fleet's metrics. Set monitoring.enabled=true." }}
{{- end }}
