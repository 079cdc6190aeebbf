{{/*
The value `admission`, as JSON. With --reuse-values, an earlier release's values lack it. YAML reads
a bare Off as false.
*/}}
{{- define "dra-driver.admission" -}}
{{- $given := .Values.admission | default dict }}
{{- dict "action" (dig "action" "Warn" $given | default "Off") "maxShare" ($given.maxShare | default "") | toJson }}
{{- end }}

{{/* The rule of both policies. A claim's or template's spec never changes once it is created. */}}
{{- define "dra-driver.admission.newClaims" -}}
- apiGroups: [resource.k8s.io]
  apiVersions: [v1]
  resources: [resourceclaims, resourceclaimtemplates]
  operations: [CREATE]
{{- end }}

{{/*
The variables of both policies. The API server converts older versions to v1 first. dyn() hides from
its type check that the kinds differ. CEL cannot flatten lists before Kubernetes 1.35, but it can
merge maps, so nested lists become one map whose keys are the fields' paths.
*/}}
{{- define "dra-driver.admission.requests" -}}
- name: path
  expression: >-
    {{ toJson .rules.holders }}[request.kind.kind]
- name: holder
  expression: >-
    request.kind.kind == 'DeviceClass' ? dyn(object).spec :
    request.kind.kind == 'ResourceClaim' ? dyn(object).spec.devices : dyn(object).spec.spec.devices
# A claim without requests has null there.
- name: topRequests
  expression: "variables.holder.?requests.orValue(null) == null ? [] : variables.holder.requests"
- name: requests
  expression: >-
    variables.topRequests.transformMapEntry(i, r, has(r.exactly) ?
      {'%s.requests[%d].exactly'.format([variables.path, i]): r.exactly} :
      r.?firstAvailable.orValue([]).transformMapEntry(j, s,
        {'%s.requests[%d].firstAvailable[%d]'.format([variables.path, i, j]): s}))
{{- end }}
