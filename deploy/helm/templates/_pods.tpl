{{/* A role's values, as YAML: its own over those of `worker`, with the flags of both. Takes the root and the role. */}}
{{- define "baton.role" -}}
{{- $common := (first .).Values.worker }}
{{- $own := get (first .).Values (last .) }}
{{- $flags := concat $common.flags ($own.flags | default list) | default list }}
{{- mergeOverwrite (deepCopy $common) (deepCopy $own) (dict "flags" $flags) | toYaml }}
{{- end }}

{{/* The part of a pod's spec that all have in common. With baton.container, it meets the `restricted` standard. */}}
{{- define "baton.pod" -}}
{{- /* A Service named baton would set BATON_PORT to a URL in every pod of the namespace. */ -}}
enableServiceLinks: false
automountServiceAccountToken: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "baton.container" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* A variable from the fleet's Secret. Takes the root, the variable's name and the key. */}}
{{- define "baton.secretVariable" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef: {name: {{ include "baton.secret" (first .) | quote }}, key: {{ last . }}}
{{- end }}

{{/* What routers and workers share. Those that take a list want the root, then the router's or the role's values. */}}

{{- define "baton.memberPod" -}}
{{ include "baton.pod" (first .) }}
{{ pick (last .) "nodeSelector" "tolerations" "affinity" | toYaml }}
{{- end }}

{{- define "baton.memberFlags" -}}
{{- range concat (first .).Values.flags (last .).flags }}
{{- if regexMatch "^--(port|role|name|advertise|redis|drain-seconds|tls-cert|api-key|admin-key|metrics-key)(=|$)" . }}
{{- fail (printf "The chart looks after %s. Take it out of the flags." (splitList "=" . | first)) }}
{{- end }}
- {{ quote . }}
{{- end }}
{{- end }}

{{- define "baton.memberVariables" -}}
- {name: BATON_MODEL, value: {{ required "Set model to a Hugging Face name or a folder." .Values.model | quote }}}
- {name: BATON_HOST, value: 0.0.0.0}
- {name: BATON_PORT, value: "8000"}
- {name: BATON_DRAIN_SECONDS, value: {{ quote .Values.drainSeconds }}}
{{ include "baton.secretVariable" (list . "BATON_SECRET" "secret") }}
- name: BATON_ACCEPTED_SECRET
  valueFrom:
    secretKeyRef: {name: {{ include "baton.secret" . | quote }}, key: accepted-secret, optional: true}
{{- with .Values.redis.urlSecret }}
- name: BATON_REDIS
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: url}
{{- else }}
{{ include "baton.secretVariable" (list . "REDIS_PASSWORD" "redis-password") }}
- {name: BATON_REDIS, value: "redis://:$(REDIS_PASSWORD)@{{ include "baton.name" . }}-redis:6379"}
{{- end }}
{{- with .Values.huggingFaceSecret }}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: token}
{{- end }}
{{- range .Values.env }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "baton.memberContainer" -}}
{{ include "baton.container" . }}
ports:
  - {name: http, containerPort: 8000}
{{- /* A member listens once it has the tokenizer. A worker is healthy, but not ready, while it loads the weights. */}}
startupProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 2
  failureThreshold: 300
livenessProbe:
  httpGet: {path: /health, port: http}
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /ready, port: http}
  periodSeconds: 2
  timeoutSeconds: 5
{{- end }}

{{- define "baton.memberMounts" -}}
- {name: cache, mountPath: /cache}
- {name: tmp, mountPath: /tmp}
{{- range .Values.volumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "baton.memberVolumes" -}}
- {{ .Values.cache | default (dict "emptyDir" dict) | merge (dict "name" "cache") | toJson }}
- {name: tmp, emptyDir: {}}
{{- range .Values.volumes }}
- {{ toJson . }}
{{- end }}
{{- end }}
