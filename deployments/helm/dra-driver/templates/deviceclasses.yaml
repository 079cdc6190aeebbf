{{- if .Values.resources.gpus.enabled }}
{{- $profiles := include "dra-driver.profiles" . | fromYaml }}
{{- $attribute := "device.attributes['gpu.nvidia.com']" }}
{{- /*
All three of NVIDIA's classes exist even where no such device does: the scheduler rejects a claim
that names a missing class, also as one of several firstAvailable alternatives.
*/}}
{{- $classes := dict }}
{{- range $class, $type := dict "gpu.nvidia.com" "gpu" "mig.nvidia.com" "mig" "vfio.gpu.nvidia.com" "vfio" }}
{{- $_ := set $classes $class (dict "test" (printf "%s.type == '%s'" $attribute $type)) }}
{{- end }}
{{- /* Of two classes with one resource name, the scheduler would use only the newer. */}}
{{- if not (values $profiles | has "nvidia.com/gpu") }}
{{- $_ := set (get $classes "gpu.nvidia.com") "resource" "nvidia.com/gpu" }}
{{- end }}
{{- range $name, $resource := $profiles }}
{{- /* has(): the slices of a profile without a name lack the attribute, which would be an error. */}}
{{- $test := printf "%[1]s.type == 'slice' && has(%[1]s.profile) && %[1]s.profile == '%[2]s'" $attribute $name }}
{{- $_ := set $classes (print $name ".gpu.nvidia.com") (dict "test" $test "resource" $resource) }}
{{- end }}
{{- if eq (include "dra-driver.migStrategy" .) "single" }}
{{- /*
nvidia.com/gpu moves to a class of its own, so that claims for its usual class get no MIG device.
Only an instance that was made by hand has a uuid: the others would be of any size.
*/}}
{{- range $class := values $classes }}
{{- if eq ($class.resource | default "") "nvidia.com/gpu" }}
{{- $test := printf "(%[1]s || %[2]s.type == 'mig' && has(%[2]s.uuid))" $class.test $attribute }}
{{- $_ := set $classes (include "dra-driver.singleClass" $) (dict "test" $test "resource" $class.resource) }}
{{- $_ := unset $class "resource" }}
{{- end }}
{{- end }}
{{- end }}
{{- range $name, $class := include "dra-driver.mixedClasses" . | fromJson }}
{{- if not $class.takenBy }}
{{- $_ := set $classes $name (set $class "test" (printf "%[1]s.type == 'mig' && %[1]s.profile == '%[2]s'" $attribute $class.profile)) }}
{{- end }}
{{- end }}
{{- range $name, $class := $classes }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $name }}
  labels: {{- include "dra-driver.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && {{ $class.test }}
  {{- with $class.resource }}
  extendedResourceName: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
