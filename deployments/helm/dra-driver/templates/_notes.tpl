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

{{/*
By DeviceClass: its extended resource, and what its devices are. From a config file, .text, and
whether migStrategy is .single.
*/}}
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
{{- range $class := values $classes }}
  {{- if and $.single (eq $class.resource "nvidia.com/gpu") }}
    {{- $_ := set $classes (include "dra-driver.singleClass" $) (deepCopy $class) }}
    {{- $_ := set $class "resource" "none" }}
  {{- end }}
{{- end }}
{{- toJson $classes }}
{{- end }}

{{/* Notes are rendered before anything is applied, so the DaemonSet still has the old config. */}}
{{- define "dra-driver.classesNote" -}}
{{- with and .Release.IsUpgrade (lookup "apps/v1" "DaemonSet" (include "dra-driver.namespace" .) (include "dra-driver.fullname" .)) }}
{{- /* The old config does not tell the old migStrategy: a value may have set it, or the chart ignored it. */}}
{{- $installed := include "dra-driver.installedClasses" $ | fromJson }}
{{- $wasSingle := hasKey $installed (include "dra-driver.singleClass" $) }}
{{- $isSingle := eq (include "dra-driver.migStrategy" $) "single" }}
{{- $before := include "dra-driver.classMeanings" (dict "root" $ "single" $wasSingle "text" (include "dra-driver.configOfPod" (list $ .spec.template))) | fromJson }}
{{- $after := include "dra-driver.classMeanings" (dict "root" $ "single" $isSingle "text" (include "dra-driver.configFile" $)) | fromJson }}
{{- range $name, $old := $before }}
  {{- $new := get $after $name }}
  {{- $change := "" }}
  {{- if not $new }}
    {{- $change = "is removed. New pods that ask for it stay Pending." }}
  {{- else if ne $old.resource $new.resource }}
    {{- $change = printf "changes its extended resource from %s to %s." $old.resource $new.resource }}
  {{- end }}
  {{- if and $new (not (deepEqual $old.cuts $new.cuts)) }}
    {{- $change = trim (printf "%s changes its slices from %s to %s." (empty $change | ternary "" (print $change " It also")) (join " or " $old.cuts | default "none") (join " or " $new.cuts | default "none")) }}
  {{- end }}
  {{- if $change }}

WARNING: the DeviceClass {{ $name }} {{ $change }}
Running pods keep what they have. "Changing a profile" in docs/sharing.md has safe steps.
{{ include "dra-driver.usersOfClasses" (dict $name $old.resource) }}
  {{- end }}
{{- end }}
{{- $mixed := include "dra-driver.mixedClasses" $ | fromJson }}
{{- $removed := dict }}
{{- range $name, $class := $installed }}
  {{- if and $class.isOurs (regexMatch (include "dra-driver.mixedClassPattern" $) $name) (not (hasKey $mixed $name)) }}
  {{- $_ := set $removed $name $class.resource }}
  {{- end }}
{{- end }}
{{- with $removed }}

WARNING: this removes {{ len . }} of the classes of migStrategy mixed, such as {{ keys . | sortAlpha | first }}.
Running pods keep what they have. New pods that ask for such a class stay Pending.
{{ include "dra-driver.usersOfClasses" . }}
{{- end }}
{{- end }}
{{- end }}

{{/* Lists whoever names a class or its resource, in any namespace. Takes the resources by class. */}}
{{- define "dra-driver.usersOfClasses" -}}
{{- $users := list }}
{{- range $kind := list "ResourceClaimTemplate" "ResourceClaim" }}
  {{- range $claim := (lookup "resource.k8s.io/v1" $kind "" "").items }}
    {{- range regexFindAll `"deviceClassName":"[^"]*` (toJson .spec) -1 }}
      {{- if hasKey $ (splitList `"` . | last) }}
      {{- $users = append $users (printf "%s %s/%s" $kind $claim.metadata.namespace $claim.metadata.name) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $resources := values . }}
{{- range $pod := (lookup "v1" "Pod" "" "").items }}
  {{- range concat .spec.containers (.spec.initContainers | default list) }}
    {{- range $limit, $_ := dig "resources" "limits" dict . }}
      {{- if or (has $limit $resources) (hasKey $ (trimPrefix "deviceclass.resource.kubernetes.io/" $limit)) }}
      {{- $users = append $users (printf "Pod %s/%s" $pod.metadata.namespace $pod.metadata.name) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $users = uniq $users }}
{{- empty $users | ternary "No claim, claim template or pod asks for it." "These ask for it:" }}
{{- range slice $users 0 (min 30 (len $users)) }}
  - {{ . }}
{{- end }}
{{- if gt (len $users) 30 }}
  and {{ sub (len $users) 30 }} more
{{- end }}
{{- end }}
