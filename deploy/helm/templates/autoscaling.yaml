{{- /* Each query is a total over a role. KEDA divides it by the threshold to get a number of workers. */}}
{{- define "baton.triggers" -}}
{{- $job := include "baton.job" . }}
{{- $context := printf `job="%s",role="context"` $job }}
{{- $generation := printf `job="%s",role="generation"` $job }}
context:
  - threshold: {{ int .Values.autoscaling.queuedTokens | quote }}
    query: sum(avg_over_time(baton_worker_queued_tokens{ {{- $context -}} }[1m]))
generation:
  {{- /* Cached blocks do not count: a warm cache is always full. A worker that is loading has no blocks. */}}
  - threshold: {{ quote .Values.autoscaling.cacheUse }}
    query: >-
      sum(avg_over_time(baton_worker_blocks{ {{- $generation }},state="active"}[1m])
      / ignoring(state) (sum without(state) (baton_worker_blocks{ {{- $generation -}} }) > 0))
  {{- /* A request also waits here during its context phase, and more generation workers would not shorten that. */}}
  - threshold: {{ quote .Values.autoscaling.waitingRequests }}
    query: >-
      clamp_min(sum(avg_over_time(baton_worker_sequences{ {{- $generation }},state="waiting"}[1m]))
      - (sum(avg_over_time(baton_worker_sequences{ {{- $context -}} }[1m])) or vector(0)), 0)
{{- end }}

{{- range $role, $triggers := include "baton.triggers" . | fromYaml }}
{{- $worker := include "baton.role" (list $ $role) | fromYaml }}
{{- if and $.Values.autoscaling.prometheus $worker.replicas }}
{{- if gt (int $worker.replicas) (int $worker.maxReplicas) }}
{{- fail (printf "The %s role's replicas are above its maxReplicas. Raise maxReplicas." $role) }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "baton.metadata" (list $ $role) | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "baton.name" $ }}-{{ $role }}
  minReplicaCount: {{ $worker.replicas }}
  maxReplicaCount: {{ $worker.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      name: {{ include "baton.name" $ }}-{{ $role }}
      behavior:
        scaleDown: # slowly, since a worker that leaves takes its cache along
          stabilizationWindowSeconds: 600
          policies: [{type: Pods, value: 1, periodSeconds: 120}]
  triggers:
    {{- range $triggers }}
    - type: prometheus
      metricType: AverageValue
      metadata: {{- set . "serverAddress" $.Values.autoscaling.prometheus | toYaml | nindent 8 }}
    {{- end }}
{{- end }}
{{- end }}
