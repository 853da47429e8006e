{{/*
Who decides a Deployment's count: the values, an autoscaler, or `kubectl scale`. An upgrade must not undo the last two.
Both templates take the root, the component, and the count in the values or "auto".
*/}}

{{/* Records what the values asked for, so that the next upgrade can tell whether that has changed. */}}
{{- define "baton.replicasAnnotation" -}}
annotations: {baton/replicas: {{ last . | quote }}}
{{- end }}

{{- define "baton.replicas" -}}
{{- $name := print (include "baton.name" (first .)) "-" (index . 1) }}
{{- $live := lookup "apps/v1" "Deployment" (first .).Release.Namespace $name }}
{{- $wanted := last . | toString }}
{{- $wantedBefore := dig "metadata" "annotations" "baton/replicas" "" $live }}

{{- /* The API server notes who set each field. */}}
{{- $wasScaled := false }}
{{- $isApplied := false }}
{{- $isCountApplied := false }}
{{- range dig "metadata" "managedFields" list $live }}
{{- $wasScaled = or $wasScaled (eq (get . "subresource") "scale") }}
{{- if eq .operation "Apply" }}
{{- $isApplied = true }}
{{- $isCountApplied = or $isCountApplied (hasKey (dig "fieldsV1" "f:spec" dict .) "f:replicas") }}
{{- end }}
{{- end }}

{{- if eq $wanted "auto" }}
{{- /*
To leave out a count that Helm has set would reset it to 1, so the running count is repeated. With server-side apply,
the field passes to the autoscaler when that first changes it. It is then left out, so that the two cannot conflict.
*/}}
{{- if and $live (or $isCountApplied (not $isApplied)) -}}
replicas: {{ $live.spec.replicas }}
{{- end }}
{{- else if or (eq $wantedBefore $wanted) (and $wasScaled (not $wantedBefore)) -}}
replicas: {{ $live.spec.replicas }}
{{- else -}}
replicas: {{ $wanted }}
{{- end }}
{{- end }}
