{{/* The device plugin's migStrategy: which MIG devices a pod's resource limits reach. */}}

{{/* none, single or mixed. As for the device plugin, the value overrides the config file. */}}
{{- define "dra-driver.migStrategy" -}}
{{- $text := .Values.config | empty | ternary "" (include "dra-driver.configFile" .) }}
{{- .Values.migStrategy | default (include "dra-driver.readConfig" (dict "root" . "text" $text) | fromJson).migStrategy | default "none" }}
{{- end }}

{{/* It has nvidia.com/gpu under single. No profile's name has a dot, so none can take it. */}}
{{- define "dra-driver.singleClass" -}}
single.mig.gpu.nvidia.com
{{- end }}

{{/* Matches the names of the classes of mixed. */}}
{{- define "dra-driver.mixedClassPattern" -}}
^mig-([0-9]+c[.])?[0-9]+g[.][0-9]+gb([.-][a-z]+)*[.]gpu[.]nvidia[.]com$
{{- end }}

{{/*
The classes of mixed by name, as JSON. Each has a profile and a resource. It has takenBy, and is not
installed, if a class of slices or one from outside this release has that name or resource.
*/}}
{{- define "dra-driver.mixedClasses" -}}
{{- $classes := dict }}
{{- if eq (include "dra-driver.migStrategy" .) "mixed" }}
  {{- $owners := dict }}
  {{- range $name, $class := include "dra-driver.installedClasses" . | fromJson }}
    {{- if not $class.isOurs }}
    {{- $_ := set (set $owners $name $name) $class.resource $name }}
    {{- end }}
  {{- end }}
  {{- range $name, $resource := include "dra-driver.profiles" . | fromJson }}
    {{- $_ := set $owners $resource (print $name ".gpu.nvidia.com") }}
  {{- end }}
  {{- $profiles := .Values.migProfiles | default list }}
  {{- range .Files.Get "files/mig-profiles.yaml" | fromYaml }}
    {{- $profiles = concat $profiles . }}
  {{- end }}
  {{- range $profiles }}
    {{- $short := print "mig-" (replace "+" "." .) }}
    {{- $name := print $short ".gpu.nvidia.com" }}
    {{- $resource := print "nvidia.com/" $short }}
    {{- $_ := set $classes $name (dict "profile" . "resource" $resource "takenBy" (get $owners $name | default (get $owners $resource))) }}
  {{- end }}
{{- end }}
{{- toJson $classes }}
{{- end }}

{{- define "dra-driver.migNote" -}}
{{- $strategy := include "dra-driver.migStrategy" . }}
{{- if eq $strategy "single" }}

migStrategy is single: a limit of nvidia.com/gpu also gets MIG devices that were made by hand.
WARNING: such limits count against {{ include "dra-driver.singleClass" . }}. Add that class to each
ResourceQuota, and to any policy that lists classes.
  {{- if include "dra-driver.profiles" . | fromJson | values | has "nvidia.com/gpu" }}

WARNING: MIG devices are not cut into slices or replicas. Each counts as one nvidia.com/gpu.
  {{- end }}
{{- else if eq $strategy "mixed" }}

migStrategy is mixed: a limit such as nvidia.com/mig-1g.10gb gets a MIG device. If your GPU has a profile
that `kubectl get deviceclasses` lacks, add it to migProfiles. Each class needs a ResourceQuota of its own.
  {{- range $name, $class := include "dra-driver.mixedClasses" . | fromJson }}
    {{- with $class.takenBy }}

WARNING: the chart makes no class for {{ $class.resource }}, as the DeviceClass {{ . }} has its name or resource.
    {{- end }}
  {{- end }}
{{- end }}
{{- if and .Values.migProfiles (ne $strategy "mixed") }}

WARNING: migProfiles is ignored, as migStrategy is {{ $strategy }}. Set it to mixed.
{{- end }}
{{- range $gate, $enabled := .Values.featureGates }}
  {{- if and (eq $gate "DynamicMIG") (eq (toString $enabled) "true") }}

MIG devices are created on demand where the cluster has the feature gate DRAPartitionableDevices.
Without it, each node gets the event PartitionableDevicesOff.
  {{- else if and (ne $gate "DynamicMIG") (regexMatch "(?i)^dynamic[-_]?mig$" $gate) }}

WARNING: featureGates.{{ $gate }} is ignored. Did you mean DynamicMIG?
  {{- end }}
{{- end }}
{{- end }}
