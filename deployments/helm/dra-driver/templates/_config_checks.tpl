{{/* The rules of the two config formats. _config.tpl says what the dicts hold. */}}

{{- define "dra-driver.checkDevicePluginConfig" -}}
{{- $before := len .found.errors }}
{{- include "dra-driver.checkField" (set . "rule" .rules.DevicePluginConfig) }}
{{- if eq (len .found.errors) $before }}
  {{- $profiles := list }}
  {{- range $key, $mode := dict "mps" "Pooled" "timeSlicing" "TimeSliced" }}
    {{- $section := get ($.value.sharing | default dict) $key | default dict }}
    {{- $resource := empty $section.renameByDefault | ternary "nvidia.com/gpu" "nvidia.com/gpu.shared" }}
    {{- range $section.resources }}
      {{- if has .name (list "nvidia.com/gpu" "gpu") }}
      {{- $profiles = append $profiles (dict "name" "shared" "resourceName" $resource "count" .replicas "mode" $mode) }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- if gt (len $profiles) 1 }}
    {{- include "dra-driver.refuse" (list . ".sharing names nvidia.com/gpu more than once. Keep one entry.") }}
  {{- end }}
  {{- if not (regexMatch "^(/|$)" ((.value.flags | default dict).nvidiaDriverRoot | default "")) }}
    {{- include "dra-driver.refuse" (list . ".flags.nvidiaDriverRoot must be an absolute path.") }}
  {{- end }}
  {{- include "dra-driver.readMigStrategy" (list . "flags.migStrategy" (.value.flags | default dict).migStrategy) }}
  {{- if .used }}
    {{- $_ := set .found "profiles" $profiles }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "dra-driver.checkNodeConfig" -}}
{{- $before := len .found.errors }}
{{- include "dra-driver.checkField" (set . "rule" .rules.NodeConfig) }}
{{- if eq (len .found.errors) $before }}
  {{- $_ := include "dra-driver.mib" (list . "serverAllowance" 0 true) }}
  {{- $_ := include "dra-driver.mib" (list . "maxShmSize" 1 false) }}
  {{- $resources := dict }}
  {{- $bySize := list }}
  {{- range $number, $profile := .value.profiles }}
    {{- $at := dict "found" $.found "path" (printf "%s.profiles[%d]" $.path $number) "value" $profile }}
    {{- $its := list }}
    {{- range $position, $size := $profile.sizes }}
      {{- $value := merge (deepCopy $size) (pick $profile "mode" "keepTogether") }}
      {{- $its = append $its (dict "found" $.found "path" (printf "%s.sizes[%d]" $at.path $position) "value" $value) }}
    {{- end }}
    {{- $its = $its | default (list $at) }}
    {{- include "dra-driver.checkProfile" (set (omit $at) "bySize" $its) }}
    {{- $bySize = concat $bySize $its }}
  {{- end }}
  {{- range $bySize }}
    {{- include "dra-driver.checkName" (set . "resources" $resources) }}
  {{- end }}
  {{- if .used }}
    {{- range $at := $bySize }}
      {{- $_ := set $.found "profiles" (append $.found.profiles .value) }}
      {{- with .value.resourceName }}
        {{- /* No error: the API server takes any text while DRAExtendedResource is off. */}}
        {{- if or (not (regexMatch $.rules.resourceName.good .)) (regexMatch $.rules.resourceName.bad .) }}
          {{- $_ := set $at.value "lacksResource" true }}
          {{- $_ := set $.found "warnings" (append $.found.warnings (printf "%s.resourceName is %q, which is no extended resource, so its DeviceClass gets none. Write it like example.com/gpu-2gb." $at.path .)) }}
        {{- end }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Whether the fields of a profile go together. .bySize has a dict like this one for each size. */}}
{{- define "dra-driver.checkProfile" -}}
{{- $profile := .value }}
{{- $largest := 0.0 }}
{{- $names := list }}
{{- range .bySize }}
  {{- $largest = maxf $largest (include "dra-driver.mib" (list . "size" 1 true)) }}
  {{- $names = append $names .value.name }}
{{- end }}
{{- $size := not (kindIs "invalid" $profile.size) }}
{{- $most := include "dra-driver.mib" (list . "maxShare" 1 false) }}
{{- $mode := $profile.mode | default "Isolated" }}
{{- $sliced := or $profile.count $size $profile.sizes }}
{{- $limited := has $mode (list "Isolated" "Pooled") }}
{{- $dynamic := eq (toString $profile.mig) "Dynamic" }}
{{- range $mistake, $isMade := dict
  "count and size are both set. Keep one." (and $profile.count $size)
  "mode is Excluded. Remove count and size." (and (eq $mode "Excluded") $sliced)
  "mode TimeSliced needs a count or a size." (and (eq $mode "TimeSliced") (not $sliced))
  "compute is per slice. Add a count or a size." (and $profile.compute (not $sliced))
  "name is for slices. Add a count or a size." (and $profile.name (not $sliced))
  "placement is for slices. Add a count or a size." (and (eq (toString $profile.placement) "Spread") (not $sliced))
  "resourceName needs a name. Add one." (and $profile.resourceName (not $profile.name))
  "keepTogether needs a name. Add one." (and $profile.keepTogether (not $profile.name) (not $profile.sizes))
  "sizes replaces name, count, size and compute. Remove them." (and $profile.sizes (or $size $profile.count $profile.name $profile.compute))
  "sizes has a name twice. Give each size its own." (lt (len (uniq $names)) (len $names))
  "multiUser needs mode Pooled." (and $profile.multiUser (ne $mode "Pooled"))
  "compute needs MPS. Use mode Isolated or Pooled." (and $profile.compute (not $limited))
  "budgets needs MPS. Use mode Isolated or Pooled." (and (has (get ($profile.budgets | default dict) "mode") (list "Enforce" "Burst")) (not $limited))
  "maxShare needs MPS. Use mode Isolated or Pooled." (and $most (not $limited))
  "sizes needs MPS. Use mode Isolated or Pooled." (and $profile.sizes (not $limited))
  "keepTogether needs MPS. Use mode Isolated or Pooled." (and $profile.keepTogether (not $limited))
  "mig is Dynamic. Remove count, size and sizes." (and $dynamic $sliced)
  "mig is Dynamic. Remove mode." (and $dynamic (eq $mode "Excluded"))
  "maxShare is less than size. Raise it." (and $most (lt (float64 $most) $largest)) }}
  {{- if $isMade }}
  {{- include "dra-driver.refuse" (list $ (print "." $mistake)) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Whether a name is free for its class and resource. .resources has the earlier names. */}}
{{- define "dra-driver.checkName" -}}
{{- with $name := .value.name }}
  {{- if eq $name "vfio" }}
  {{- include "dra-driver.refuse" (list $ ".name is vfio, whose DeviceClass is taken. Rename it.") }}
  {{- end }}
  {{- $resource := $.value.resourceName | default (print "nvidia.com/" $name) }}
  {{- range $other, $owned := $.resources }}
    {{- if and (eq $other $name) (ne $owned $resource) }}
    {{- include "dra-driver.refuse" (list $ (printf ".name %s stands for both %s and %s. Keep one resourceName, or use different names." $name $owned $resource)) }}
    {{- else if and (ne $other $name) (eq $owned $resource) }}
    {{- include "dra-driver.refuse" (list $ (printf ".resourceName %s already belongs to profile %s. They cannot both own it: change one." $resource $other)) }}
    {{- end }}
  {{- end }}
  {{- $_ := set $.resources $name $resource }}
{{- end }}
{{- end }}

{{/* Checks .value against .rule, which is a part of files/config-fields.json. */}}
{{- define "dra-driver.checkField" -}}
{{- $rule := .rule }}
{{- $value := .value }}
{{- $kind := kindOf $value }}
{{- if eq $kind "float64" }}
  {{- $kind = eq (floor $value) $value | ternary "int" "float" }}
{{- end }}
{{- $words := dict "int" "a whole number" "float" "a decimal number" "string" "a string" "bool" "true or false" "map" "a mapping" "slice" "a list" "invalid" "empty" "quantity" "a quantity such as 10Gi" }}
{{- $problem := "" }}
{{- if and (eq $kind "invalid") $rule.nullable }}
{{- else if and (eq $rule.kind "quantity") (has $kind (list "string" "int" "float")) }}
{{- else if ne $kind $rule.kind }}
  {{- $problem = printf "must be %s, not %s." (get $words $rule.kind) (get $words $kind) }}
  {{- if and (eq $kind "string") (has $rule.kind (list "int" "bool")) }}
    {{- $problem = print $problem " Write it without quotes or a unit." }}
  {{- else if and (eq $rule.kind "string") (has $kind (list "int" "float" "bool")) }}
    {{- $problem = print $problem " Put it in quotes." }}
  {{- end }}
{{- else if and $rule.choices (not (has $value $rule.choices)) }}
  {{- $problem = printf "is %q. Use one of: %s." $value (compact $rule.choices | join ", ") }}
{{- else if and $rule.pattern (not (regexMatch $rule.pattern $value)) }}
  {{- $problem = printf "is %q, but must match %s (lower-case letters, digits and dashes)." $value $rule.pattern }}
{{- else if and (hasKey $rule "least") (lt $value $rule.least) }}
  {{- $problem = printf "must be at least %v." $rule.least }}
{{- else if and (hasKey $rule "most") (gt $value $rule.most) }}
  {{- $problem = printf "must be at most %v." $rule.most }}
{{- else if has $kind (list "map" "slice") }}
  {{- range $key, $inner := $value }}
    {{- $path := printf (eq $kind "map" | ternary "%s.%v" "%s[%v]") $.path $key }}
    {{- with $rule.each | default (get ($rule.fields | default dict) (toString $key)) }}
      {{- include "dra-driver.checkField" (dict "found" $.found "path" $path "value" $inner "rule" .) }}
    {{- else }}
      {{- if $rule.strict }}
      {{- include "dra-driver.refuse" (list $ (printf " has an unknown field %q. Use one of: %s." $key (keys $rule.fields | sortAlpha | join ", "))) }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- range $rule.required }}
    {{- if not (hasKey $value .) }}
    {{- include "dra-driver.refuse" (list $ (printf " lacks the field %s. Add it." .)) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- with $problem }}
  {{- include "dra-driver.refuse" (list $ (print " " .)) }}
{{- end }}
{{- end }}

{{/*
A field of .value in whole MiB, or nothing if it is not set. Takes a list: the caller's dict, the
field's name, the least MiB allowed, and whether it must fit on one GPU.
*/}}
{{- define "dra-driver.mib" -}}
{{- $at := index . 0 }}
{{- $field := index . 1 }}
{{- $least := index . 2 }}
{{- $given := index $at.value $field }}
{{- if not (kindIs "invalid" $given) }}
  {{- $text := toString $given | trim }}
  {{- $number := regexFind `^[+-]?(\d{1,30}\.\d{0,30}|\d{1,30}|\.\d{1,30})` $text }}
  {{- $unit := trimPrefix $number $text }}
  {{- $factors := dict "n" 1e-9 "u" 1e-6 "m" 1e-3 "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15 "E" 1e18 "Ki" 0x1p10 "Mi" 0x1p20 "Gi" 0x1p30 "Ti" 0x1p40 "Pi" 0x1p50 "Ei" 0x1p60 }}
  {{- $factor := regexMatch `^[eE][+-]?\d{1,2}$` $unit | ternary (print "1" $unit) (get $factors $unit) }}
  {{- $mib := divf (mulf $number $factor) 0x1p20 | floor }}
  {{- $problem := "" }}
  {{- $advice := "Write it like 10Gi or 512Mi." }}
  {{- if not (and $number $factor) }}
    {{- $problem = "not a quantity" }}
    {{- if and $number (regexMatch `^(?i) ?[KMGT]i?B?$` $unit) }}
      {{- $letter := trim $unit | trunc 1 | upper }}
      {{- $advice = printf "Write %s%s or %s%si." $number (replace "K" "k" $letter) $number $letter }}
    {{- end }}
  {{- else if lt $mib (float64 $least) }}
    {{- $problem = printf "less than the least allowed, %dMi" $least }}
    {{- if and (not $unit) (gt (float64 $number) 0.0) }}
      {{- $advice = printf "Without a unit it counts bytes: write %sMi or %sGi." $number $number }}
    {{- end }}
  {{- else if and (index . 3) (gt $mib 0x1p20) }}
    {{- $problem = "larger than any GPU" }}
  {{- end }}
  {{- with $problem }}
    {{- include "dra-driver.refuse" (list $at (printf ".%s is %q, which is %s. %s" $field $text . $advice)) }}
  {{- end }}
  {{- $mib }}
{{- end }}
{{- end }}
