{{- if not .Values.existingSecret }}
{{- $name := include "baton.name" . }}
{{- /* An upgrade keeps what the cluster has, or old and new pods would refuse each other. */}}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" . | nindent 4 }}
data:
  {{- range list "secret" "api-key" "admin-key" "metrics-key" "redis-password" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
