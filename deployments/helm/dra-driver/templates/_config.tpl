{{/*
Reads the value `config` as the plugin does (dra_driver/config), so that Helm refuses what the
plugin would. tests/config/test_agreement.py holds the two to one result.

A template returns only text, so these write into a dict, .found:
  errors    sentences that start with the field that they are about
  warnings  the same, for the notes
  profiles  those of the config that is used, one for each of a profile's sizes, with
            lacksResource where resourceName is malformed
  migStrategy  the outermost valid one on the way to that config, if there is one
*/}}

{{/* The content of the plugin's config file. */}}
{{- define "dra-driver.configFile" -}}
{{- $config := .Values.config }}
{{- if not (kindIs "string" $config) }}
{{- toYaml $config }}
{{- else if and (contains "\x00" $config) (not (fromYaml $config).Error) }}
{{- /* UTF-16, which Helm can parse but a manifest cannot hold. */}}
{{- fromYaml $config | toYaml }}
{{- else }}
{{- $config }}
{{- end }}
{{- end }}

{{- define "dra-driver.configVolume" -}}
name: config
downwardAPI:
  items:
    - path: config.yaml
      fieldRef: {fieldPath: "metadata.annotations['dra-driver/config']"}
    {{- /* Tells the plugin that the DeviceClasses which its config needs are made. */}}
    - path: helm-chart
      fieldRef: {fieldPath: "metadata.labels['helm.sh/chart']"}
{{- end }}

{{/* .found as JSON, for the config file .text. It never fails: the text may be an earlier one. */}}
{{- define "dra-driver.readConfig" -}}
{{- $found := dict "errors" list "warnings" list "profiles" list }}
{{- $rules := .root.Files.Get "files/config-fields.json" | fromJson }}
{{- $_ := include "dra-driver.findConfig" (dict "found" $found "rules" $rules "path" "config" "value" .text "used" true "depth" 0) }}
{{- toJson $found }}
{{- end }}

{{/* .found.profiles of the chart's config, as JSON. Fails for a config that the plugin refuses. */}}
{{- define "dra-driver.checkedProfiles" -}}
{{- $text := .Values.config | empty | ternary "" (include "dra-driver.configFile" .) }}
{{- $found := include "dra-driver.readConfig" (dict "root" . "text" $text) | fromJson }}
{{- with $found.errors }}
{{- fail (slice . 0 (min 20 (len .)) | join "\n") }}
{{- end }}
{{- toJson $found.profiles }}
{{- end }}

{{/* Each named profile, and each of its multiples, with its extended resource. */}}
{{- define "dra-driver.profiles" -}}
{{- $resources := dict }}
{{- range $profile := include "dra-driver.checkedProfiles" . | fromJsonArray }}
{{- if .name }}
{{- $resource := empty .lacksResource | ternary (.resourceName | default (print "nvidia.com/" .name)) "" }}
{{- $_ := set $resources .name $resource }}
{{- range untilStep 2 (.keepTogether | add1 | int) 1 }}
{{- $_ := set $resources (print $profile.name ".x" .) (and $resource (print $resource ".x" .)) }}
{{- end }}
{{- end }}
{{- end }}
{{- toJson $resources }}
{{- end }}

{{/* By extended resource, how many of its slices are kept on one GPU. As JSON. */}}
{{- define "dra-driver.keptTogether" -}}
{{- $kept := dict }}
{{- range include "dra-driver.checkedProfiles" . | fromJsonArray }}
{{- if and .keepTogether (not .lacksResource) }}
{{- $resource := .resourceName | default (print "nvidia.com/" .name) }}
{{- $_ := set $kept $resource (max .keepTogether (get $kept $resource)) }}
{{- end }}
{{- end }}
{{- toJson $kept }}
{{- end }}

{{/* Takes a list: the caller's dict with .found and .path, and the rest of the sentence. */}}
{{- define "dra-driver.refuse" -}}
{{- $at := first . }}
{{- $_ := set $at.found "errors" (append $at.found.errors (print $at.path (last .))) }}
{{- end }}

{{/* Sets .value, which is text, to its one document. */}}
{{- define "dra-driver.parseConfig" -}}
{{- /* Helm would read these as booleans and numbers, and the plugin reads them as text. */}}
{{- $text := regexReplaceAll `(?m)(:[ \t]+)([yYnN]|[0-9]+[eE][-+]?[0-9]+|[0-9]*\.[0-9]+[eE][0-9]+|0[0-9]*[89][0-9]*|0o[0-7]+)([ \t]*[,}]|[ \t]+#|[ \t]*\r?$)` (replace "\ufeff" "" .value) "${1}'${2}'${3}" }}
{{- $documents := list }}
{{- range regexSplit `(?m)^(%YAML .*|---)(\s|$)` $text -1 }}
{{- $document := fromYaml . }}
{{- if $document.Error }}
{{- include "dra-driver.refuse" (list $ (printf " is not a YAML mapping in UTF-8 (for a file, use --set-file config=FILE): %v" $document.Error)) }}
{{- else if $document }}
{{- $documents = append $documents $document }}
{{- end }}
{{- end }}
{{- if gt (len $documents) 1 }}
{{- include "dra-driver.refuse" (list . (printf " has %d documents. Keep only the config." (len $documents))) }}
{{- end }}
{{- $_ := set . "value" (first $documents) }}
{{- end }}

{{/* Looks for the config in .value, which may be a ConfigMap or some chart's values. */}}
{{- define "dra-driver.findConfig" -}}
{{- if kindIs "string" .value }}
{{- include "dra-driver.parseConfig" . }}
{{- end }}
{{- $value := .value }}
{{- $inner := dict "found" .found "rules" .rules "used" .used "depth" (add1 .depth) }}
{{- if and (kindIs "map" $value) (not (pick $value "apiVersion" "kind" "profiles" "version" "flags" "sharing" "mig-configs")) }}
  {{- include "dra-driver.readMigStrategy" (list . "migStrategy" $value.migStrategy) }}
  {{- if kindIs "map" $value.mig }}
  {{- include "dra-driver.readMigStrategy" (list . "mig.strategy" $value.mig.strategy) }}
  {{- end }}
{{- end }}
{{- if not $value }}
  {{- if and .used (not .found.migStrategy) }}
  {{- $_ := set .found "warnings" (append .found.warnings (print .path " is empty, so no GPU is cut into slices or excluded.")) }}
  {{- end }}
{{- else if not (kindIs "map" $value) }}
  {{- include "dra-driver.refuse" (list . " must be a mapping.") }}
{{- else if gt .depth 4 }}
  {{- include "dra-driver.refuse" (list . " is wrapped too many times. Pass the config itself.") }}
{{- else if and (hasKey $value "mig-configs") (not (hasKey $value "sharing")) }}
  {{- include "dra-driver.refuse" (list . " is a config of mig-parted, not of this driver or the device plugin. Apply it with nvidia-mig-parted: the MIG devices that it makes are published with no config.") }}
{{- else if and (pick $value "version" "flags" "sharing") (not (pick $value "apiVersion" "kind" "profiles")) }}
  {{- include "dra-driver.checkDevicePluginConfig" . }}
{{- else if eq (toString $value.kind) "ConfigMap" }}
  {{- include "dra-driver.findEntries" (set . "key" "data") }}
{{- else if or $value.kind $value.profiles }}
  {{- include "dra-driver.checkNodeConfig" . }}
{{- else if and (kindIs "map" $value.devicePlugin) $value.devicePlugin.config }}
  {{- include "dra-driver.findConfig" (set (set $inner "path" (print .path ".devicePlugin.config")) "value" $value.devicePlugin.config) }}
{{- else if $value.config }}
  {{- include "dra-driver.findConfig" (set (set $inner "path" (print .path ".config")) "value" $value.config) }}
{{- else if not (omit $value "name" "default" "create" "fallbackStrategies" "map") }}
  {{- include "dra-driver.findEntries" (set . "key" "map") }}
{{- else if not (omit $value "name" "default" "create" "data") }}
  {{- include "dra-driver.findEntries" (set . "key" "data") }}
{{- else if .hasMigStrategy }}
  {{- include "dra-driver.findConfig" (set . "value" dict) }}
{{- else }}
  {{- include "dra-driver.checkNodeConfig" . }}
{{- end }}
{{- end }}

{{/* Takes a list: the caller's dict, a key below its .path, and the key's value. Refuses nothing. */}}
{{- define "dra-driver.readMigStrategy" -}}
{{- $at := first . }}
{{- $given := index . 2 }}
{{- if and (not (kindIs "invalid" $given)) (toString $given) }}
  {{- $_ := set $at "hasMigStrategy" true }}
  {{- if not $at.used }}
  {{- else if has $given (list "none" "single" "mixed") }}
    {{- $_ := set $at.found "migStrategy" ($at.found.migStrategy | default $given) }}
  {{- else }}
    {{- $_ := set $at.found "warnings" (append $at.found.warnings (printf "%s.%s is %q, and is ignored. Use one of: none, single, mixed." $at.path (index . 1) (toString $given))) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The configs under .key of .value. The default one is used, or else the only one. */}}
{{- define "dra-driver.findEntries" -}}
{{- $entries := get .value .key | default dict }}
{{- if not (kindIs "map" $entries) }}
  {{- include "dra-driver.refuse" (list . (printf ".%s must be a mapping of names to configs." .key)) }}
{{- else if $entries }}
  {{- $names := keys $entries | sortAlpha }}
  {{- $used := and (eq .key "map") (has "default" $names) | ternary "default" "" }}
  {{- $used = .value.default | default (eq (len $names) 1 | ternary (first $names) $used) | toString }}
  {{- range $name, $entry := $entries }}
    {{- include "dra-driver.findConfig" (dict "found" $.found "rules" $.rules "path" (printf "%s.%s.%s" $.path $.key $name) "value" $entry "used" (and $.used (eq $name $used)) "depth" (add1 $.depth)) }}
  {{- end }}
  {{- if not $used }}
    {{- include "dra-driver.refuse" (list . (printf ".%s has %d entries: \"%s\". %s. For nodes that differ, write a NodeConfig whose profiles select by nodeLabels." .key (len $names) (join `", "` $names) (empty .value.kind | ternary "Name one in default" "Keep one"))) }}
  {{- else if not (has $used $names) }}
    {{- include "dra-driver.refuse" (list . (printf ".default is %q, which is no entry of %s. Use one of: %s." $used .key (join ", " $names))) }}
  {{- end }}
{{- else if .value.name }}
  {{- include "dra-driver.refuse" (list . (printf " only names the ConfigMap %q. Pass that ConfigMap itself, as kubectl get configmap --output=yaml prints it." (toString .value.name))) }}
{{- else }}
  {{- include "dra-driver.findConfig" (set . "value" dict) }}
{{- end }}
{{- end }}
