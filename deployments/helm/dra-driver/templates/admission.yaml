{{- /* What `kubectl apply` says of claims, templates and classes. See docs/admission.md. */}}
{{- $admission := include "dra-driver.admission" . | fromJson }}
{{- if and .Values.resources.gpus.enabled (ne $admission.action "Off") }}
{{- $context := dict "root" . "admission" $admission "rules" (.Files.Get "files/admission-rules.json" | fromJson) }}
{{- range $suffix := list "mistakes" (empty $admission.maxShare | ternary "" "max-share") | compact }}
{{- $name := printf "%s-%s" (include "dra-driver.fullname" $) $suffix }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "dra-driver.labels" $ | nindent 4 }}
spec: {{- include (print "dra-driver.policy." $suffix) $context | nindent 2 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "dra-driver.labels" $ | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [{{ $admission.action }}]
{{- end }}
{{- end }}
