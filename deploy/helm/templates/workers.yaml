{{- range $role := list "context" "generation" }}
{{- $component := list $ $role }}
{{- $worker := include "baton.role" $component | fromYaml }}
{{- $resources := $worker.resources | default dict }}
{{- $isAutoscaled := all $.Values.autoscaling.prometheus $worker.replicas }}
{{- $count := list $ $role (ternary "auto" $worker.replicas $isAutoscaled) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "baton.metadata" $component | nindent 2 }}
  {{- include "baton.replicasAnnotation" $count | nindent 2 }}
spec:
  {{- include "baton.replicas" $count | nindent 2 }}
  progressDeadlineSeconds: 3600 # a new worker may have to download the model
  strategy:
    rollingUpdate: {{ toJson $worker.rollingUpdate }}
  selector:
    matchLabels: {{- include "baton.componentLabels" $component | nindent 6 }}
  template:
    metadata:
      labels: {{- include "baton.componentLabels" $component | nindent 8 }}
    spec:
      {{- include "baton.memberPod" (list $ $worker) | nindent 6 }}
      {{- with $worker.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      terminationGracePeriodSeconds: {{ add $.Values.drainSeconds 5 }}
      containers:
        - name: worker
          image: {{ quote $worker.image }}
          args:
            - worker
            - --role={{ $role }}
            {{- include "baton.memberFlags" (list $ $worker) | indent 12 }}
          env:
            - name: BATON_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: BATON_ADVERTISE
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- if $worker.gpus }}
            {{- $resources = merge $resources (dict "limits" (dict $worker.gpuResource $worker.gpus)) }}
            - {name: BATON_DEVICE, value: cuda} # so that a GPU that does not work is an error, not a slow worker
            - {name: BATON_TENSOR_PARALLEL, value: {{ quote $worker.gpus }}}
            {{- end }}
            {{- if dig "requests" "cpu" "" $resources }}
            - name: BATON_THREADS # or torch would start one for each of the node's cores
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
            {{- end }}
            {{- include "baton.memberVariables" $ | nindent 12 }}
          {{- include "baton.memberContainer" $ | nindent 10 }}
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            {{- include "baton.memberMounts" $ | nindent 12 }}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ $worker.sharedMemory }}}
        {{- include "baton.memberVolumes" $ | nindent 8 }}
{{- end }}
