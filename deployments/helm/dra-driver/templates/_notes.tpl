{{/* The warnings of NOTES.txt. Each is empty, or starts with an empty line. */}}

{{- define "dra-driver.configNote" -}}
{{- if not (kindIs "invalid" .Values.config) }}
{{- range (include "dra-driver.readConfig" (dict "root" . "text" (include "dra-driver.configFile" .)) | fromJson).warnings }}

WARNING: {{ . }}
{{- end }}
{{- range $resource, $most := include "dra-driver.keptTogether" . | fromJson }}
{{- if include "dra-driver.mutatingPolicyVersion" $ }}

WARNING: a pod's limit {{ $resource }}: 2 becomes {{ $resource }}.x2: 1, and so on up to {{ $most }}.
A ResourceQuota on {{ $resource }} does not count those: give each its own.
{{- else }}

WARNING: the cluster has no MutatingAdmissionPolicy, so a pod with the limit {{ $resource }}: 2 is
refused, and told to ask for {{ $resource }}.x2: 1. To have that done for it, switch on the feature gate
MutatingAdmissionPolicy and the API admissionregistration.k8s.io/v1beta1, and upgrade this release.
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- define "dra-driver.overlapNote" -}}
{{- $strategy := include "dra-driver.updateStrategy" . | fromYaml }}
{{- $unavailable := dig "rollingUpdate" "maxUnavailable" 0 $strategy | toString }}
{{- if not (has $unavailable (list "0" "0%")) }}

WARNING: kubeletPlugin.updateStrategy.rollingUpdate.maxUnavailable is {{ $unavailable }}, which turns
overlapping upgrades off. Each old plugin stops before its replacement starts: GPU pods can neither
start nor stop in between, and a replacement that fails leaves its node with no plugin. Set it to 0.
{{- end }}
{{- end }}

{{/* By DeviceClass: its extended resource, and what its devices are. From a config file, .text. */}}
{{- define "dra-driver.classMeanings" -}}
{{- $classes := dict "gpu.nvidia.com" (dict "resource" "nvidia.com/gpu" "cuts" list) }}
{{- range (include "dra-driver.readConfig" . | fromJson).profiles }}
  {{- if .name }}
    {{- $name := print .name ".gpu.nvidia.com" }}
    {{- $resource := .resourceName | default (print "nvidia.com/" .name) }}
    {{- $size := include "dra-driver.mib" (list (dict "found" (dict "errors" list) "value" .) "size" 1 true) }}
    {{- $cut := empty $size | ternary (printf "1/%v of a GPU" .count) (print $size "Mi") }}
    {{- $cut = printf "%s %s" (.mode | default "Isolated") $cut }}
    {{- with .compute }}
      {{- $cut = printf "%s with %v%% of the threads" $cut . }}
    {{- end }}
    {{- $cuts := append (dig $name "cuts" list $classes) $cut | uniq | sortAlpha }}
    {{- $_ := set $classes $name (dict "resource" $resource "cuts" $cuts) }}
    {{- $profile := .name }}
    {{- range untilStep 2 (.keepTogether | add1 | int) 1 }}
      {{- $_ := set $classes (printf "%s.x%d.gpu.nvidia.com" $profile .) (dict "resource" (print $resource ".x" .) "cuts" $cuts) }}
    {{- end }}
    {{- if eq $resource "nvidia.com/gpu" }}
      {{- $_ := set (get $classes "gpu.nvidia.com") "resource" "none" }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toJson $classes }}
{{- end }}

{{/* Notes are rendered before anything is applied, so the DaemonSet still has the old config. */}}
{{- define "dra-driver.classesNote" -}}
{{- with and .Release.IsUpgrade (lookup "apps/v1" "DaemonSet" (include "dra-driver.namespace" .) (include "dra-driver.fullname" .)) }}
{{- $before := include "dra-driver.classMeanings" (dict "root" $ "text" (include "dra-driver.configOfPod" (list $ .spec.template))) | fromJson }}
{{- $after := include "dra-driver.classMeanings" (dict "root" $ "text" (include "dra-driver.configFile" $)) | fromJson }}
{{- range $name, $old := $before }}
  {{- $new := get $after $name }}
  {{- $change := "" }}
  {{- if not $new }}
    {{- $change = "is removed. New pods that ask for it stay Pending." }}
  {{- else if ne $old.resource $new.resource }}
    {{- $change = printf "changes its extended resource from %s to %s." $old.resource $new.resource }}
  {{- end }}
  {{- if and $new (not (deepEqual $old.cuts $new.cuts)) }}
    {{- $change = trim (printf "%s changes its slices from %s to %s." (empty $change | ternary "" (print $change " It also")) (join " or " $old.cuts) (join " or " $new.cuts)) }}
  {{- end }}
  {{- if $change }}
    {{- $users := include "dra-driver.usersOfClass" (dict "class" $name "resource" $old.resource) | fromJsonArray }}

WARNING: the DeviceClass {{ $name }} {{ $change }}
Running pods keep what they have. "Changing a profile" in docs/sharing.md has safe steps.
{{ empty $users | ternary "No claim, claim template or pod asks for it." "These ask for it:" }}
    {{- range slice $users 0 (min 30 (len $users)) }}
  - {{ . }}
    {{- end }}
    {{- if gt (len $users) 30 }}
  and {{ sub (len $users) 30 }} more
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Whoever names .class or its .resource, in any namespace, as a JSON list. */}}
{{- define "dra-driver.usersOfClass" -}}
{{- $users := list }}
{{- range $kind := list "ResourceClaimTemplate" "ResourceClaim" }}
  {{- range (lookup "resource.k8s.io/v1" $kind "" "").items }}
    {{- if contains (printf `"deviceClassName":%q` $.class) (toJson .spec) }}
    {{- $users = append $users (printf "%s %s/%s" $kind .metadata.namespace .metadata.name) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range $pod := (lookup "v1" "Pod" "" "").items }}
  {{- range concat .spec.containers (.spec.initContainers | default list) }}
    {{- if or (dig "resources" "limits" $.resource "" .) (dig "resources" "limits" (print "deviceclass.resource.kubernetes.io/" $.class) "" .) }}
    {{- $users = append $users (printf "Pod %s/%s" $pod.metadata.namespace $pod.metadata.name) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- uniq $users | toJson }}
{{- end }}
