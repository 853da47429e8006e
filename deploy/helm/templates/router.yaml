{{- $component := list . "router" }}
{{- $router := .Values.router }}
{{- $count := list . "router" $router.replicas }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "baton.metadata" $component | nindent 2 }}
  {{- include "baton.replicasAnnotation" $count | nindent 2 }}
spec:
  {{- include "baton.replicas" $count | nindent 2 }}
  progressDeadlineSeconds: 3600 # a router is ready only once a worker is
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "baton.componentLabels" $component | nindent 6 }}
  template:
    metadata:
      labels: {{- include "baton.componentLabels" $component | nindent 8 }}
    spec:
      {{- include "baton.memberPod" (list . $router) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $router.preStopSeconds .Values.drainSeconds 5 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {{- include "baton.selector" $component | nindent 12 }}
      containers:
        - name: router
          image: {{ quote $router.image }}
          args:
            - router
            {{- include "baton.memberFlags" (list . $router) | indent 12 }}
          env:
            {{- include "baton.secretVariable" (list . "BATON_API_KEY" "api-key") | nindent 12 }}
            {{- include "baton.secretVariable" (list . "BATON_ADMIN_KEY" "admin-key") | nindent 12 }}
            {{- if .Values.monitoring.enabled }}
            - name: BATON_METRICS_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "baton.secret" . | quote }}, key: metrics-key, optional: true}
            {{- end }}
            {{- include "baton.memberVariables" . | nindent 12 }}
          {{- include "baton.memberContainer" . | nindent 10 }}
          lifecycle:
            preStop: # a router stops listening at SIGTERM, so that must wait until no proxy sends it connections
              sleep: {seconds: {{ $router.preStopSeconds }}}
          resources: {{ toJson $router.resources }}
          volumeMounts: {{- include "baton.memberMounts" . | nindent 12 }}
      volumes: {{- include "baton.memberVolumes" . | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "baton.metadata" $component | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "baton.componentLabels" $component | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
