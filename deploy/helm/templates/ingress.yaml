{{- with .Values.ingress }}
{{- if .host }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "baton.metadata" (list $ "router") | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - {hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }}}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          {{- range list "/v1" "/tokenize" "/detokenize" }}
          - path: {{ . }}
            pathType: Prefix
            backend:
              service: {name: {{ include "baton.name" $ }}-router, port: {name: http}}
          {{- end }}
{{- end }}
{{- end }}
