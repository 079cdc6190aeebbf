{{/*
What an upgrade finds in the cluster. `helm template` and a client-side dry run find nothing.
*/}}

{{/* This release's plugin pods, as JSON. */}}
{{- define "dra-driver.installedPods" -}}
{{- $pods := list }}
{{- if .Release.IsUpgrade }}
{{- range (lookup "v1" "Pod" (include "dra-driver.namespace" .) "").items }}
  {{- $pod := . }}
  {{- range .metadata.ownerReferences }}
    {{- if and (eq .kind "DaemonSet") (eq .name (include "dra-driver.fullname" $)) }}
    {{- $pods = append $pods $pod }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
{{- toJson $pods }}
{{- end }}

{{/* The cluster's DeviceClasses by name, each with its resource and whether it isOurs. As JSON. */}}
{{- define "dra-driver.installedClasses" -}}
{{- $classes := dict }}
{{- range (lookup "resource.k8s.io/v1" "DeviceClass" "" "").items }}
  {{- $notes := .metadata.annotations | default dict }}
  {{- $isOurs := and (eq (get $notes "meta.helm.sh/release-name") $.Release.Name) (eq (get $notes "meta.helm.sh/release-namespace") $.Release.Namespace) }}
  {{- $_ := set $classes .metadata.name (dict "resource" (dig "spec" "extendedResourceName" "" .) "isOurs" $isOurs) }}
{{- end }}
{{- toJson $classes }}
{{- end }}

{{/* The config file of a pod, or of a pod template. Takes a list: the root, and that pod. */}}
{{- define "dra-driver.configOfPod" -}}
{{- $pod := last . }}
{{- dig "metadata" "annotations" "dra-driver/config" "" $pod }}
{{- range $pod.spec.volumes }}
  {{- if and (eq .name "config") .configMap }}
  {{- lookup "v1" "ConfigMap" (include "dra-driver.namespace" (first $)) .configMap.name | dig "data" "config.yaml" "" }}
  {{- end }}
{{- end }}
{{- end }}
