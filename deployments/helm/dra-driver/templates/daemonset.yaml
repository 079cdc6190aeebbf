{{- if .Values.resources.gpus.enabled }}
{{- $plugin := .Values.kubeletPlugin }}
{{- $container := $plugin.containers.gpus }}
{{- $settings := include "dra-driver.settings" . | fromYaml }}
{{- /* The user's own entries replace ours: server-side apply refuses a name that appears twice. */}}
{{- range $container.env }}
{{- $_ := unset $settings .name }}
{{- end }}
{{- /* A node that is held for a preemption needs its plugin, to release the victims' claims. */}}
{{- $tolerations := $plugin.tolerations | default list }}
{{- if and (kindIs "map" .Values.controller) .Values.controller.preemption }}
{{- $tolerations = append $tolerations (dict "key" "dra-driver/preemption" "operator" "Exists") }}
{{- end }}
{{- $annotations := $plugin.podAnnotations | default dict | deepCopy }}
{{- /*
The config is part of the pod. So a change replaces the pods, and an old pod never reads the new
config when its container restarts, as it would from a ConfigMap.
*/}}
{{- if .Values.config }}
{{- $_ := set $annotations "dra-driver/config" (include "dra-driver.configFile" .) }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "dra-driver.fullname" . }}
  namespace: {{ include "dra-driver.namespace" . }}
  labels: {{- include "dra-driver.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "dra-driver.selectorLabels" . | nindent 6 }}
  updateStrategy: {{- include "dra-driver.updateStrategy" . | nindent 4 }}
  {{- if le (int $container.healthcheckPort) 0 }}
  # Without probes, even a plugin that exits at start is Ready for a moment.
  minReadySeconds: 10
  {{- end }}
  template:
    metadata:
      labels: {{- include "dra-driver.podLabels" . | nindent 8 }}
      {{- with $annotations }}
      annotations:
        {{- range $name, $value := . }}
        {{ toJson $name }}: {{ toJson $value }}
        {{- end }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "dra-driver.serviceAccountName" . }}
      # MPS daemons outlive this pod, and the driver root is read through /proc/1/root.
      hostPID: true
      {{- range $field, $value := dict
        "priorityClassName" $plugin.priorityClassName
        "securityContext" $plugin.podSecurityContext
        "imagePullSecrets" .Values.imagePullSecrets
        "nodeSelector" $plugin.nodeSelector
        "tolerations" $tolerations
        "affinity" $plugin.affinity }}
      {{- with $value }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: gpus
          image: {{ include "dra-driver.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- if eq (toString .Values.maskNvidiaDriverParams) "true" }}
          # A runtime refuses volumes in /proc. A simulated driver has no such file.
          command:
            - sh
            - -ec
            - |
              params=/proc/driver/nvidia/params
              if [ -e $params ]; then
                sed '/^ModifyDeviceFiles:/s/1/0/' $params >/dev/shm/nvidia-params
                mount --no-mtab --bind /dev/shm/nvidia-params $params
              fi
              exec dra-driver run
          {{- else }}
          command: [dra-driver, run]
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {{- toYaml $container.securityContext | nindent 12 }}
          {{- with $container.resources }}
          resources: {{- toYaml . | nindent 12 }}
          {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # Makes the socket names unique, so that two pods can overlap during an upgrade.
            - name: POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
            {{- range $name, $value := $settings }}
            {{- with $value }}
            - name: {{ $name }}
              value: {{ quote . }}
            {{- end }}
            {{- end }}
            {{- with $container.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with include "dra-driver.metricsPort" . }}
          ports:
            - {name: metrics, containerPort: {{ . }}}
          {{- end }}
          {{- $port := int $container.healthcheckPort }}
          {{- if gt $port 0 }}
          startupProbe:
            grpc: {port: {{ $port }}, service: liveness}
            periodSeconds: 1
            timeoutSeconds: 10
            failureThreshold: 300
          livenessProbe:
            grpc: {port: {{ $port }}, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          # Ready means registered with the kubelet: an upgrade stops the old pod only then.
          readinessProbe:
            grpc: {port: {{ $port }}, service: readiness}
            periodSeconds: 3
            timeoutSeconds: 5
          {{- end }}
          # The kubelet and the runtime are told these paths, so they match the host's.
          volumeMounts:
            - name: plugins
              mountPath: {{ clean $plugin.kubeletPluginsDirectoryPath | quote }}
              # Each daemon's tmpfs mounts must reach the host.
              mountPropagation: Bidirectional
            - name: plugins-registry
              mountPath: {{ clean $plugin.kubeletRegistrarDirectoryPath | quote }}
            - name: cdi
              mountPath: {{ clean $plugin.cdiRoot | quote }}
            {{- if .Values.config }}
            - name: config
              mountPath: /etc/dra-driver
              readOnly: true
            {{- end }}
      volumes:
        {{- if .Values.config }}
        - {{ include "dra-driver.configVolume" . | nindent 10 | trim }}
        {{- end }}
        - name: plugins
          hostPath:
            path: {{ clean $plugin.kubeletPluginsDirectoryPath | quote }}
            type: DirectoryOrCreate
        # Not created if missing: a wrong kubelet root should stop the pod, with an event.
        - name: plugins-registry
          hostPath:
            path: {{ clean $plugin.kubeletRegistrarDirectoryPath | quote }}
            type: Directory
        - name: cdi
          hostPath:
            path: {{ clean $plugin.cdiRoot | quote }}
            type: DirectoryOrCreate
{{- end }}
