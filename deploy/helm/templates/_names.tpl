{{/* Every object's name starts with this. 52 leaves room for "-generation" in a name of 63. */}}
{{- define "baton.name" -}}
{{- ternary .Release.Name (print .Release.Name "-baton") (contains "baton" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "baton.secret" -}}
{{- .Values.existingSecret | default (include "baton.name" .) -}}
{{- end }}

{{/* The `job` label of this fleet's metrics. */}}
{{- define "baton.job" -}}
{{ .Release.Namespace }}/{{ include "baton.name" . }}
{{- end }}

{{- define "baton.labels" -}}
app.kubernetes.io/name: baton
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* These three take a list: the root, then components. */}}
{{- define "baton.componentLabels" -}}
{{ include "baton.labels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "baton.metadata" -}}
name: {{ include "baton.name" (first .) }}-{{ last . }}
labels: {{- include "baton.componentLabels" . | nindent 2 }}
{{- end }}

{{- define "baton.selector" -}}
matchLabels: {{- include "baton.labels" (first .) | nindent 2 }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: {{ toJson (rest .) }}}
{{- end }}
