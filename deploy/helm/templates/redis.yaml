{{- if not .Values.redis.urlSecret }}
{{- $component := list . "redis" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "baton.metadata" $component | nindent 2 }}
spec:
  replicas: 1
  strategy:
    type: Recreate # two at once would each see a part of the fleet
  selector:
    matchLabels: {{- include "baton.componentLabels" $component | nindent 6 }}
  template:
    metadata:
      labels: {{- include "baton.componentLabels" $component | nindent 8 }}
    spec:
      {{- include "baton.pod" . | nindent 6 }}
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          command: [redis-server, --save, "", --requirepass, $(REDIS_PASSWORD)]
          env: {{- include "baton.secretVariable" (list . "REDIS_PASSWORD" "redis-password") | nindent 12 }}
          {{- include "baton.container" . | nindent 10 }}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          resources: {{ toJson .Values.redis.resources }}
---
apiVersion: v1
kind: Service
metadata: {{- include "baton.metadata" $component | nindent 2 }}
spec:
  selector: {{- include "baton.componentLabels" $component | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}
