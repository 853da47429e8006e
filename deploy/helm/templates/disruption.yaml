{{- range list "router" "context" "generation" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "baton.metadata" (list $ .) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: {{- include "baton.selector" (list $ .) | nindent 4 }}
{{- end }}
