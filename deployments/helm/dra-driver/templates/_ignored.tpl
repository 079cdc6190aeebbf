{{/*
Values of NVIDIA's chart that have no effect here, with the reason. values.schema.json accepts
exactly these beside our own, so that a values file written for that chart installs unchanged.
*/}}
{{- define "dra-driver.inapplicableValues" -}}
allowDefaultNamespace: any namespace is allowed
altProcDevices: it serves ComputeDomains
gpuResourcesEnabledOverride: no confirmation is needed
kubeletPlugin.containers.computeDomains: it serves ComputeDomains
kubeletPlugin.containers.init: there is no init container
kubeletPlugin.metrics.computeDomainHttpEndpoint: it serves ComputeDomains
resourceApiVersion: resource.k8s.io/v1 is always used
resources.computeDomains: keep NVIDIA's chart for these, with resources.gpus.enabled=false
webhook: admission.action checks configs without one
{{- end }}

{{/* Those of them that this release sets, one a line. */}}
{{- define "dra-driver.ignoredValues" -}}
{{- range $path, $reason := include "dra-driver.inapplicableValues" . | fromYaml }}
{{- $value := $.Values }}
{{- range $key := splitList "." $path }}
{{- $value = index ($value | default dict) $key }}
{{- end }}
{{- if not (kindIs "invalid" $value) }}
  - {{ $path }}: {{ $reason }}
{{- end }}
{{- end }}
{{- /* NVIDIA's chart has a controller too, for ComputeDomains, with more values than ours. */}}
{{- $controller := kindIs "map" .Values.controller | ternary .Values.controller dict }}
{{- range $key, $_ := omit $controller "enabled" "preemption" "healAfterSeconds" "healsPerMinute" "replicas" "resources" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
  - controller.{{ $key }}: this chart's controller has no such value
{{- end }}
{{- if and $controller.preemption (not $controller.enabled) }}
  - controller.preemption: it needs controller.enabled=true
{{- end }}
{{- if include "dra-driver.imageIsNvidias" . }}
  - image.repository: it and image.tag name NVIDIA's plugin; set them to an image of this one
{{- end }}
{{- end }}
