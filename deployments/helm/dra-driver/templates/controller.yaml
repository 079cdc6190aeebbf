{{- /* With --reuse-values, an earlier release's values have none of the controller's. */}}
{{- $controller := kindIs "map" .Values.controller | ternary .Values.controller dict }}
{{- if and .Values.resources.gpus.enabled $controller.enabled }}
{{- $name := printf "%s-controller" (include "dra-driver.fullname" . | trunc 52 | trimSuffix "-") }}
{{- $namespace := include "dra-driver.namespace" . }}
{{- /* A name of its own keeps its pods out of every selector that means the plugin's. */}}
{{- $selector := dict "app.kubernetes.io/name" (printf "%s-controller" (include "dra-driver.name" . | trunc 52)) "app.kubernetes.io/instance" .Release.Name }}
{{- $labels := merge (deepCopy $selector) (include "dra-driver.labels" . | fromYaml) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  replicas: {{ dig "replicas" 1 $controller }}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- toYaml $labels | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      {{- range $field, $value := merge (pick $controller "priorityClassName" "nodeSelector" "affinity") (pick .Values "imagePullSecrets") }}
      {{- with $value }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      # Or a node that it holds could keep it from coming back to open that node.
      tolerations: {{- append ($controller.tolerations | default list) (dict "key" "dra-driver/preemption" "operator" "Exists") | toYaml | nindent 8 }}
      containers:
        - name: controller
          image: {{ include "dra-driver.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [dra-driver, controller]
          args:
            - --namespace={{ $namespace }}
            - --lease-name={{ $name }}
            - --logging-format={{ eq .Values.logFormat "json" | ternary "json" "text" }}
            {{- if $controller.preemption }}
            - --preemption
            {{- end }}
            {{- with $controller.healAfterSeconds }}
            - --heal-after-seconds={{ int . }}
            {{- end }}
            {{- with $controller.healsPerMinute }}
            - --heals-per-minute={{ int . }}
            {{- end }}
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- with $controller.resources }}
          resources: {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
rules:
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims, resourceslices, deviceclasses]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods/eviction, events]
    verbs: [create]
  # The policy below narrows the patches. Without preemption, they only open a node that was held.
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [get, list, watch, patch]
  {{- if $controller.preemption }}
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list]
  - apiGroups: [resource.k8s.io]
    resources: [devicetaintrules]
    verbs: [list]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name }}]
    verbs: [get, update]
{{- range $kind := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- if eq $kind "Role" }}
  namespace: {{ $namespace }}
  {{- end }}
  labels: {{- toYaml $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $namespace }}}
{{- end }}
---
# RBAC's patch would let it change any pod's image. It needs one taint, and its toleration.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes, pods], operations: [UPDATE]}
  matchConditions:
    - name: sent-by-the-controller
      expression: request.userInfo.username == 'system:serviceaccount:{{ $namespace }}:{{ $name }}'
  variables:
    - name: list
      expression: "request.resource.resource == 'nodes' ? 'taints' : 'tolerations'"
    # Of the old and the new object, all that must stay as it is.
    - name: fixed
      expression: >-
        [dyn(oldObject), dyn(object)].map(o, [
          dyn(o.spec.transformMap(k, v, k != variables.list, v)),
          dyn(o.spec[?variables.list].orValue([]).filter(t, t.?key.orValue('') != 'dra-driver/preemption' || t.?effect.orValue('') != 'NoSchedule')),
          dyn(o.metadata.transformMap(k, v, !(k in ['annotations', 'managedFields', 'generation']), v)),
          dyn(o.metadata.?annotations.orValue({}).transformMap(k, v, k != 'dra-driver/preemption', v))])
  validations:
    - expression: variables.fixed[0] == variables.fixed[1]
      message: the controller may change only the taint, toleration and annotation dra-driver/preemption
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
