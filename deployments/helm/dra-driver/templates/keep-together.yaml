{{- /*
Keeps the slices of a resource limit on one GPU, for profiles with keepTogether.

The scheduler makes the claim for a limit itself, with no constraint, and allocates it before
admission sees it. So the pod is changed instead: nvidia.com/gpu-4gb: 5 becomes nvidia.com/gpu-4gb.x5: 1,
which is one device. A second policy refuses what could still span GPUs, and says what to write.
*/}}
{{- define "dra-driver.mutatingPolicyVersion" -}}
{{- if .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/MutatingAdmissionPolicy" -}}
v1
{{- else if .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy" -}}
v1beta1
{{- end }}
{{- end }}

{{- /* What both policies match. Takes a list: the resources with their most, and the operations. */}}
{{- define "dra-driver.keepTogether.match" -}}
failurePolicy: Fail
matchConstraints:
  resourceRules:
    - apiGroups: [""]
      apiVersions: [v1]
      resources: [pods]
      operations: {{ last . | toJson }}
matchConditions:
  - name: asks-for-several-slices
    expression: >-
      (object.spec.containers + object.spec.?initContainers.orValue([])).exists(c,
        dyn(c).?resources.?limits.orValue({}).exists(name, amount,
          name in {{ first . | keys | sortAlpha | toJson }} && !(amount in ['0', '1'])))
{{- end }}

{{- $kept := and .Values.resources.gpus.enabled (include "dra-driver.keptTogether" . | fromJson) }}
{{- if $kept }}
{{- $name := printf "%s-keep-together" (include "dra-driver.fullname" .) }}
{{- /* By resource and amount, the resource that is that many slices as one device. */}}
{{- $multiples := dict }}
{{- $guarded := dict }}
{{- range $resource, $most := $kept }}
  {{- $byAmount := dict }}
  {{- range untilStep 2 (add1 $most | int) 1 }}
    {{- $_ := set $byAmount (toString .) (print $resource ".x" .) }}
    {{- $_ := set $guarded (print $resource ".x" .) $resource }}
  {{- end }}
  {{- $_ := set $multiples $resource $byAmount }}
  {{- $_ := set $guarded $resource $resource }}
{{- end }}
{{- with include "dra-driver.mutatingPolicyVersion" . }}
---
apiVersion: admissionregistration.k8s.io/{{ . }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "dra-driver.labels" $ | nindent 4 }}
spec:
  {{- include "dra-driver.keepTogether.match" (list $multiples (list "CREATE" "UPDATE")) | nindent 2 }}
  reinvocationPolicy: IfNeeded
  variables:
    - name: multiples
      expression: {{ toJson $multiples | quote }}
    {{- /*
    Each is where a container's resources are, a limit's name, and its new name. An update is the same
    manifest applied again, and leaves a pod from before this policy alone. CEL cannot flatten lists yet.
    */}}
    - name: renames
      expression: >-
        {{- range $list := list "initContainers" "containers" }}
        {{- range $resource, $_ := $kept }}
        dyn(object.spec).?{{ $list }}.orValue([]).transformList(i, c, [
          '/spec/{{ $list }}/' + string(i) + '/resources/', '{{ $resource }}',
          variables.multiples['{{ $resource }}'][?c.?resources.?limits[?'{{ $resource }}'].orValue('')].optMap(multiple,
            (request.operation == 'CREATE' ? !(multiple in c.resources.limits) :
              dyn(oldObject.spec).?{{ $list }}[?i].?resources.?limits[?multiple].hasValue()) ? multiple : ''
          ).orValue('')
        ]).filter(rename, rename[2] != '') +
        {{- end }}
        {{- end }}
        []
  mutations:
    {{- /* The API server has copied the limits to the requests by now. */}}
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          {{- range $field := list "limits" "requests" }}
          variables.renames.map(r, JSONPatch{op: 'remove', path: r[0] + '{{ $field }}/' + jsonpatch.escapeKey(r[1])}) +
          variables.renames.map(r, JSONPatch{op: 'add', path: r[0] + '{{ $field }}/' + jsonpatch.escapeKey(r[2]), value: '1'}) +
          {{- end }}
          []
---
apiVersion: admissionregistration.k8s.io/{{ . }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "dra-driver.labels" $ | nindent 4 }}
spec:
  policyName: {{ $name }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "dra-driver.labels" . | nindent 4 }}
spec:
  {{- include "dra-driver.keepTogether.match" (list $guarded (list "CREATE")) | nindent 2 }}
  variables:
    - name: multiples
      expression: {{ toJson $multiples | quote }}
    - name: slices
      expression: {{ toJson $guarded | quote }}
    - name: limits
      expression: >-
        (object.spec.containers + object.spec.?initContainers.orValue([])).map(c,
          dyn(c).?resources.?limits.orValue({}).transformList(name, amount,
            name in variables.slices && !(amount in ['0', '1']), [string(name), string(amount)])
        ).filter(found, size(found) > 0).map(found, found[0])
    - name: name
      expression: variables.limits[0][0]
    - name: amount
      expression: variables.limits[0][1]
  validations:
    - expression: size(variables.limits) == 0
      messageExpression: >-
        'the limit ' + variables.name + ': ' + variables.amount + ' could get slices of several GPUs. ' +
        variables.multiples[?variables.name][?variables.amount].optMap(multiple,
          'Write ' + multiple + ': 1, which is that many on one GPU'
        ).orValue(
          'Ask for at most ' + string(size(variables.multiples[variables.slices[variables.name]]) + 1) +
          ' of ' + variables.slices[variables.name] + ', or use a ResourceClaimTemplate')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "dra-driver.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
