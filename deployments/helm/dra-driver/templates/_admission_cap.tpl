{{/*
The policy for admission.maxShare. Which GPUs a claim will get is not known yet, so all of its shares
add up, each firstAvailable counts as its largest alternative, and allocationMode All as the 32
devices that a claim can have. Amounts are in bytes, and as doubles they cannot overflow.
*/}}
{{- define "dra-driver.policy.max-share" -}}
{{- $classes := include "dra-driver.sliceSizes" .root | fromJson }}
{{- $largest := 0 }}
{{- range $classes }}{{ $largest = max $largest . }}{{ end }}
{{- $sliceless := list "vfio.gpu.nvidia.com" }}
{{- if eq (include "dra-driver.migStrategy" .root) "single" }}
{{- $sliceless = append $sliceless (include "dra-driver.singleClass" .) }}
{{- end }}
{{- range $name, $class := include "dra-driver.mixedClasses" .root | fromJson }}
{{- if not $class.takenBy }}{{ $sliceless = append $sliceless $name }}{{ end }}
{{- end }}
{{- $label := "dra-driver/max-share" -}}
{{- /* Even a binding that only warns refuses requests if its policy is broken and fails closed. */ -}}
failurePolicy: {{ eq .admission.action "Deny" | ternary "Fail" "Ignore" }}
matchConstraints:
  namespaceSelector:
    matchExpressions:
      - {key: {{ $label }}, operator: NotIn, values: [unlimited]}
  resourceRules:
    {{- include "dra-driver.admission.newClaims" . | nindent 4 }}
variables:
  {{- include "dra-driver.admission.requests" . | nindent 2 }}
  - name: cap
    expression: dyn(namespaceObject).metadata.?labels[?'{{ $label }}'].orValue('{{ .admission.maxShare }}')
  - name: sliceMib
    expression: {{ toJson $classes | printf "dyn(%s)" | quote }}
  # An admin's request takes no share.
  - name: asking
    expression: >-
      variables.requests.transformMap(_, r, !r.?adminAccess.orValue(false), {
        'request': r,
        'isOurs': dyn(r.deviceClassName.matches({{ toJson .rules.patterns.ourClass }})),
        'amounts': r.?capacity.?requests.orValue({})})
  # The memory that a request names. 0 is none.
  - name: named
    expression: >-
      variables.asking.transformMap(_, a,
        ([0.0] + (['{{ .rules.driver }}/memory'] + (a.isOurs ? ['memory'] : [])).filter(name, name in a.amounts)
          .map(name, quantity(a.amounts[name]).asApproximateFloat())).max())
  # The memory of each device. 0 is unknown. An operator's own class may reach any slice.
  - name: each
    expression: >-
      variables.asking.transformMap(field, a, a.request.deviceClassName in variables.sliceMib ?
        double(variables.sliceMib[a.request.deviceClassName]) * 1048576.0 :
        a.request.deviceClassName.endsWith('.gpu.nvidia.com') && !(a.request.deviceClassName in {{ toJson $sliceless }}) ?
          [variables.named[field], {{ $largest }}.0 * 1048576.0].max() : variables.named[field])
  - name: shares
    expression: >-
      variables.each.transformMap(field, bytes, bytes > 0.0, bytes * (
        variables.asking[field].request.?allocationMode.orValue('') == 'All' ? 32.0 :
        double(variables.asking[field].request.?count.orValue(1))))
  - name: total
    expression: >-
      size(variables.shares) == 0 ? 0.0 : variables.topRequests.transformList(i, _, ['%s.requests[%d].'.format([variables.path, i])].map(prefix,
        ([0.0] + variables.shares.transformList(field, bytes, field.startsWith(prefix), bytes)).max())[0]).sum()
  - name: isCapValid
    expression: variables.cap.matches({{ toJson .rules.patterns.quantity }}) && isQuantity(variables.cap)
  {{- if eq (toString .root.Values.consumableShares) "memory" }}
  # With no amount, a request gets all of a GPU's memory.
  - name: unbounded
    expression: >-
      variables.asking.filter(field, variables.asking[field].isOurs && variables.named[field] == 0.0 &&
        !(variables.asking[field].request.deviceClassName in variables.sliceMib) &&
        variables.asking[field].request.deviceClassName != 'vfio.gpu.nvidia.com')
  {{- end }}
validations:
  - expression: variables.total == 0.0 || variables.isCapValid
    messageExpression: >-
      'The label {{ $label }} of this namespace is "' + variables.cap + '". Ask the operator to write it like 8Gi, or unlimited.'
    reason: Forbidden
  - expression: variables.total == 0.0 || !variables.isCapValid || variables.total <= quantity(variables.cap).asApproximateFloat()
    messageExpression: >-
      '%s.requests ask for up to %dMi of GPU memory in all, and the operator allows a claim at most %s. %s'.format([
        variables.path, int(variables.total / 1048576.0 + 0.999), variables.cap,
        variables.shares.exists(field, variables.asking[field].request.?allocationMode.orValue('') == 'All') ?
          'Replace allocationMode All with a count.' : 'Ask for less.'])
    message: The claim asks for more GPU memory than the operator allows. Ask for less.
    reason: Forbidden
  {{- if eq (toString .root.Values.consumableShares) "memory" }}
  - expression: size(variables.unbounded) == 0
    messageExpression: >-
      variables.unbounded.min() + ' names no amount of memory, so it could get all of a GPU. Set capacity.requests.memory to at most ' + variables.cap + '.'
    reason: Forbidden
  {{- end }}
{{- end }}

{{/* Each class of slices with the MiB of its largest device, as JSON. 0: that depends on the GPU. */}}
{{- define "dra-driver.sliceSizes" -}}
{{- $sizes := dict }}
{{- $isSingle := eq (include "dra-driver.migStrategy" .) "single" }}
{{- $text := .Values.config | empty | ternary "" (include "dra-driver.configFile" .) }}
{{- range (include "dra-driver.readConfig" (dict "root" . "text" $text) | fromJson).profiles }}
  {{- if .name }}
    {{- $mib := include "dra-driver.mib" (list (dict "found" (dict "errors" list) "value" .) "size" 1 true) }}
    {{- $name := .name }}
    {{- range untilStep 1 (.keepTogether | default 1 | add1 | int) 1 }}
      {{- $class := printf "%s%s.gpu.nvidia.com" $name (eq . 1 | ternary "" (print ".x" .)) }}
      {{- $_ := set $sizes $class (max (mul (float64 $mib) .) (get $sizes $class | default 0)) }}
    {{- end }}
    {{- if and $isSingle (eq (.resourceName | default (print "nvidia.com/" $name)) "nvidia.com/gpu") }}
      {{- $_ := set $sizes (include "dra-driver.singleClass" $) (get $sizes (print $name ".gpu.nvidia.com")) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toJson $sizes }}
{{- end }}

{{- define "dra-driver.maxShareNote" -}}
{{- $admission := include "dra-driver.admission" . | fromJson }}
{{- if $admission.maxShare }}
{{- if ne $admission.action "Deny" }}

WARNING: admission.maxShare refuses nothing while admission.action is {{ $admission.action }}. Set it to Deny.
{{- end }}
{{- range $class, $mib := include "dra-driver.sliceSizes" . | fromJson }}
{{- if not $mib }}

WARNING: admission.maxShare does not cover {{ $class }}, as the size of its slices depends on the GPU.
Give its profile a size in place of the count, or a maxShare of its own.
{{- end }}
{{- end }}
{{- end }}
{{- end }}
