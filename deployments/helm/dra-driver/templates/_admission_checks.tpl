{{/*
The policy that finds what `dra-driver validate` finds. The kinds, fields, ranges and names come from
files/admission-rules.json, which `make generate` makes from the plugin's own types.
tests/chart/test_admission.py holds the two to one result.

Each check is a variable with a list of findings. A finding has
  says            its sentences
  given, choices  if a name is wrong, for the "Did you mean" that is added to them

An expression may cost only so much, so a part that is far larger than any real one is left to the
plugin. For the same reason the policy fails open: it must never refuse another driver's object.
*/}}
{{- define "dra-driver.policy.mistakes" -}}
failurePolicy: Ignore
matchConstraints:
  resourceRules:
    {{- include "dra-driver.admission.newClaims" . | nindent 4 }}
    - apiGroups: [resource.k8s.io]
      apiVersions: [v1]
      resources: [deviceclasses]
      operations: [CREATE, UPDATE]
matchConditions:
  # An old class with a mistake can still get labels and lose finalizers.
  - name: spec-is-new
    expression: oldObject == null || object.spec != oldObject.spec
variables:
  {{- include "dra-driver.admission.requests" . | nindent 2 }}
  {{- include "dra-driver.admission.configs" .rules | nindent 2 }}
  {{- include "dra-driver.admission.names" .rules | nindent 2 }}
  {{- include "dra-driver.admission.sizes" .rules | nindent 2 }}
  - name: findings
    expression: >-
      variables.wrongKinds + variables.unknownFields + variables.wrongTypes + variables.wrongChoices +
      variables.outOfRange + variables.conflicts + variables.wrongSizes + variables.wrongCapacities +
      variables.wrongDrivers + variables.typos
  # A message with a control character, or over 5 KiB, would be dropped.
  - name: shown
    expression: >-
      variables.findings.transformList(i, f, i < 5,
        (size(f.says) <= 400 ? f.says : f.says.substring(0, 200) + '...' + f.says.substring(size(f.says) - 200))
          .findAll('[ -~]+').join('?') +
        (!has(f.choices) ? '' : [f.choices.split(', ').transformMapEntry(_, c,
          {c: size(f.given) > 100 ? 0.0 : {{ include "dra-driver.admission.likeness" (list "f.given" "c") }} })
        ].map(scores, [scores.transformList(_, n, n).max()].map(best, best >= {{ .rules.likeness.near }} ?
          ' Did you mean ' + scores.filter(c, scores[c] == best).min() + '?' : ' Use one of: ' + f.choices + '.')[0])[0]))
validations:
  - expression: size(variables.findings) == 0
    # Sorted, as maps have no order.
    messageExpression: >-
      variables.shown.transformList(rank, _,
        variables.shown.filter(a, size(variables.shown.filter(b, b < a)) == rank).join(' ')
      ).filter(text, text != '').join(' ') +
      (size(variables.findings) > 5 ? ' There is more: run dra-driver validate.' : '')
    message: It has a mistake. Run dra-driver validate on it.
{{- end }}

{{/* CEL for the part of their letters that two names have in common, from 0.0 to 1.0. */}}
{{- define "dra-driver.admission.likeness" -}}
{{- $given := printf "%s.lowerAscii()" (first .) }}
{{- $name := printf "%s.lowerAscii()" (last .) -}}
2.0 * double(size({{ $name }}.split('').transformList(at, letter, size({{ $given }}.split(letter)) > size({{ $name }}.substring(0, at).split(letter)), at))) / double(size({{ first . }}) + size({{ last . }}))
{{- end }}

{{/* Walks the configs level by level. A node is a field with its value and the name of its rule. */}}
{{- define "dra-driver.admission.configs" -}}
{{- range $name, $table := .tables }}
- name: {{ $name }}Of
  expression: {{ toJson $table | quote }}
{{- end }}
- name: configs
  expression: >-
    variables.holder.?config.orValue([]).transformMapEntry(i, c, has(c.opaque) && has(c.opaque.parameters) &&
      type(c.opaque.parameters) == map, {'%s.config[%d].opaque'.format([variables.path, i]): c.opaque})
- name: ourConfigs
  expression: >-
    variables.configs.transformList(field, c, c.driver == {{ toJson .driver }},
      {'field': dyn(field + '.parameters'), 'rule': c.parameters.?kind.orValue(null), 'value': c.parameters})
- name: wrongKinds
  expression: >-
    variables.ourConfigs.filter(n, !(n.rule in {{ toJson .kinds }})).map(n,
      type(n.rule) == string && n.rule in {{ toJson .unsupported }} ?
        {'says': n.field + '.kind ' + {{ toJson .unsupported }}[n.rule]} :
        {'says': n.field + '.kind ' + (n.rule == null ? 'is missing.' :
           type(n.rule) == string ? 'is ' + strings.quote(n.rule) + '.' : 'must be a string.'),
         'given': type(n.rule) == string ? string(n.rule) : '', 'choices': {{ join ", " .kinds | toJson }} })
- name: level0
  expression: variables.ourConfigs.filter(n, n.rule in {{ toJson .kinds }})
{{- $levels := list }}
{{- range $above := until (int .depth) }}
{{- $levels = append $levels (printf "variables.level%d" (add1 $above)) }}
- name: level{{ add1 $above }}
  expression: >-
    variables.level{{ $above }}.transformMapEntry(_, n,
      type(n.value) == map && size(n.value) <= 32 && (n.rule in variables.fieldsOf || n.rule + '.*' in variables.typesOf),
      n.value.transformMapEntry(key, value, {
        n.field + (key.matches('^[A-Za-z_]\\w*$') ? '.' + key : '[' + strings.quote(key) + ']'): {
          'rule': dyn(!(n.rule in variables.fieldsOf) ? n.rule + '.*' : key in variables.fieldsOf[n.rule] ? n.rule + '.' + key : ''),
          'parent': n.rule, 'key': key, 'value': value}})
    ).transformList(field, n, {'field': dyn(field), 'rule': n.rule, 'parent': n.parent, 'key': n.key, 'value': n.value})
{{- end }}
- name: allNodes
  expression: {{ join " + " $levels }}
- name: nodes
  expression: >-
    variables.allNodes.filter(n, n.rule != '').map(n, {'field': n.field, 'rule': n.rule, 'value': n.value, 'type': dyn(
      type(n.value) == string ? {{ toJson .nouns.str }} : type(n.value) == int ? {{ toJson .nouns.int }} :
      type(n.value) == map ? {{ toJson .nouns.dict }} : type(n.value) == bool ? {{ toJson .nouns.bool }} :
      type(n.value) == double ? {{ toJson .nouns.float }} : type(n.value) == list ? {{ toJson .nouns.list }} :
      {{ toJson .nouns.NoneType }})})
- name: wellTyped
  expression: variables.nodes.filter(n, n.value != null && n.type in variables.typesOf[n.rule])
- name: mappings
  expression: (variables.level0 + variables.wellTyped).filter(n, n.rule in variables.fieldsOf)
- name: unknownFields
  expression: >-
    variables.allNodes.filter(n, n.rule == '').map(n, {'says': n.field + ' is an unknown field.',
      'given': string(n.key), 'choices': variables.fieldsOf[n.parent].join(', ')}) +
    variables.mappings.filter(n, size(n.value) > 32).map(n, {'says': n.field + ' has unknown fields.',
      'given': '', 'choices': variables.fieldsOf[n.rule].join(', ')})
- name: wrongTypes
  expression: >-
    variables.nodes.filter(n, !(n.type in variables.typesOf[n.rule])).map(n, {'says': n.field + ' must be ' +
      variables.typesOf[n.rule].filter(t, t != {{ toJson .nouns.NoneType }}).join(' or ') + ', not ' + n.type + '.' +
      (type(n.value) == string && !({{ toJson .nouns.dict }} in variables.typesOf[n.rule]) ? ' Write it without quotes or a unit.' : '')})
# A required field is one with choices. Where there is only one, the fix is certain.
- name: chosen
  expression: >-
    variables.mappings.filter(n, n.rule in variables.requiredOf && n.value[?variables.requiredOf[n.rule]].orValue(null) == null).map(n, {
      'says': n.field + '.' + variables.requiredOf[n.rule] + ' is missing.', 'given': '', 'rule': n.rule + '.' + variables.requiredOf[n.rule]}) +
    variables.wellTyped.filter(n, n.rule in variables.choicesOf && !(n.value in variables.choicesOf[n.rule])).map(n, {
      'says': n.field + ' is ' + strings.quote(n.value) + '.', 'given': string(n.value), 'rule': string(n.rule)})
- name: wrongChoices
  expression: >-
    variables.chosen.map(f, size(variables.choicesOf[f.rule]) == 1 ?
      {'says': f.says + ' Use ' + variables.choicesOf[f.rule][0] + '.'} :
      {'says': string(f.says), 'given': string(f.given), 'choices': variables.choicesOf[f.rule].join(', ')})
- name: outOfRange
  expression: >-
    variables.wellTyped.filter(n, n.rule in variables.rangesOf &&
      (n.value < variables.rangesOf[n.rule][0] || n.value > variables.rangesOf[n.rule][1])
    ).map(n, {'says': n.field + ' is "' + string(n.value) + '". ' + variables.rangeAdviceOf[n.rule]})
- name: conflicts
  expression: >-
    variables.mappings.filter(n, n.rule in variables.conflictsOf && variables.conflictsOf[n.rule].exists(strategy, other,
      n.value.?strategy.orValue(null) == dyn(strategy) && n.value[?other].orValue(null) != null)
    ).map(n, {'says': n.field + '.' + variables.conflictsOf[n.rule][n.value.strategy] + ' does not go with strategy ' +
      n.value.strategy + '. Remove it or change the strategy.'})
{{- end }}

{{/*
Names in requests, selectors and constraints. A near miss may be another driver's real name, so it
counts only beside a class that is ours. The kind and apiVersion of a config prove nothing alone:
a driver that is derived from NVIDIA's has the same.
*/}}
{{- define "dra-driver.admission.names" -}}
{{- $driver := toJson .driver }}
{{- $attributes := join ", " .attributes | toJson }}
{{- $capacities := join ", " .capacities | toJson }}
- name: ourRequests
  expression: variables.requests.transformMap(_, r, r.deviceClassName.matches({{ toJson .patterns.ourClass }}), true)
- name: selecting
  expression: >-
    (request.kind.kind == 'DeviceClass' ? dyn({variables.path: variables.holder}) : dyn(variables.requests))
      .transformMap(_, each, has(each.selectors), each.selectors.map(s, s.?cel.?expression.orValue('')))
# Each selector without its comments.
- name: code
  expression: >-
    variables.selecting.transformList(_, texts, texts.map(text, size(text) + 10).sum()).sum() > 32768 ? [] :
    variables.selecting.transformMapEntry(field, texts, texts.transformMapEntry(i, text, {
      '%s.selectors[%d].cel.expression'.format([field, i]): {'holder': dyn(field),
        'text': dyn(text.findAll({{ toJson .patterns.piece }}).filter(piece, !piece.startsWith('//')).join())}})
    ).transformList(field, s, {'field': dyn(field), 'text': s.text, 'holder': s.holder})
- name: isAllOurs
  expression: >-
    request.kind.kind != 'DeviceClass' ? size(variables.ourRequests) > 0 && size(variables.ourRequests) == size(variables.requests) :
    object.metadata.?name.orValue('').matches({{ toJson .patterns.ourClass }}) ||
    [variables.code.map(s, string(s.text)).join(';').findAll({{ toJson .patterns.driverTest }})].all(tests, size(tests) > 0 &&
      tests.all(test, test.contains('==') && test.replace('"', "'").split("'")[1] == {{ $driver }}))
- name: selectors
  expression: >-
    variables.code.map(s, {'field': dyn(s.field), 'text': dyn(s.text), 'isOurs': dyn(variables.isAllOurs || s.holder in variables.ourRequests),
      'guarded': dyn(s.text.findAll({{ toJson .patterns.guard }}).join(' ').findAll('\\w+'))})
- name: capacities
  expression: >-
    variables.requests.transformList(_, r, size(r.?capacity.?requests.orValue({}))).sum() > 1024 ? [] :
    variables.requests.transformMapEntry(field, r, r.?capacity.?requests.orValue({}).transformMapEntry(key, amount, {
      field + '.capacity.requests' + (key.contains('/') ? '[' + strings.quote(key) + ']' : '.' + key):
        {'parts': dyn(('/' + key).split('/')), 'amount': amount, 'isOurs': dyn(field in variables.ourRequests)}})
    ).transformList(field, c, {'field': dyn(field), 'domain': c.parts[size(c.parts) - 2], 'name': c.parts[size(c.parts) - 1],
      'amount': c.amount, 'isOurs': c.isOurs})
- name: ourCapacities
  expression: variables.capacities.filter(c, c.domain == {{ $driver }} || c.domain == '' && c.isOurs)
- name: wrongCapacities
  expression: >-
    variables.ourCapacities.filter(c, !(c.name in {{ toJson .capacities }} || c.name.matches({{ toJson .patterns.memorySlice }})))
      .map(c, {'says': c.field + ' is not a capacity of a GPU.', 'given': string(c.name), 'choices': {{ $capacities }} })
# Each use of a driver's name, with the attribute or capacity that follows it.
- name: mentions
  expression: >-
    variables.selectors.transformMapEntry(i, s, s.text.findAll({{ printf "%s|%s" .patterns.driverTest .patterns.lookup | toJson }})
      .transformMapEntry(j, found, {'%d %d'.format([i, j]): [found.replace('"', "'").split("'")].map(parts, {
        'field': s.field, 'isOurs': s.isOurs, 'guarded': s.guarded, 'domain': dyn(parts[1]),
        'name': dyn(size(parts) > 3 ? parts[3] : found.endsWith('(') ? '' : parts[2].find('\\w+')),
        'known': dyn(parts[0].contains('capacity') ? {{ $capacities }} : {{ $attributes }})})[0]})
    ).transformList(_, mention, mention) +
    variables.holder.?constraints.orValue([]).transformMapEntry(i, c, c.transformMapEntry(key, name,
      key in ['matchAttribute', 'distinctAttribute'] && name.contains('/'), {'%s.constraints[%d].%s'.format([variables.path, i, key]): name.split('/')})
    ).transformList(field, parts, {'field': dyn(field), 'isOurs': dyn(variables.isAllOurs), 'guarded': dyn([]),
      'domain': dyn(parts[0]), 'name': dyn(parts[1]), 'known': dyn({{ $attributes }})})
# Configs of our kinds for another driver. Beside other classes, that driver may serve one of them.
- name: strayConfigs
  expression: >-
    variables.configs.transformList(field, c, c.driver != {{ $driver }} && c.parameters.?kind.orValue(null) in {{ toJson .kinds }}, {
      'says': dyn(field + '.driver is ' + strings.quote(c.driver) + ', so the config is ignored.'), 'driver': dyn(c.driver),
      'looksOurs': dyn(c.parameters.?apiVersion.orValue(null) == dyn({{ toJson .versions }}[c.parameters.kind]))}
    ).filter(c, variables.isAllOurs || c.looksOurs && size(variables.ourRequests) > 0 &&
      !variables.requests.exists(_, r, r.deviceClassName == c.driver)
    ).map(c, {'says': dyn(c.says), 'driver': dyn(c.driver), 'isCertain': dyn(variables.isAllOurs && c.looksOurs)})
- name: strayDomains
  expression: >-
    (variables.capacities + variables.mentions).filter(m, m.isOurs && !(m.domain in ['', {{ $driver }}, 'resource.kubernetes.io']))
      .transformList(i, m, i < 64 && !(has(m.guarded) && m.name in m.guarded), {
        'says': dyn(m.field + ' names the driver ' + strings.quote(m.domain) + '.'), 'driver': dyn(m.domain),
        'isCertain': dyn(m.name != '' && m.domain.matches({{ toJson .patterns.nvidiaDomain }}))})
- name: wrongDrivers
  expression: >-
    (variables.strayConfigs + variables.strayDomains).filter(s, s.isCertain).map(s, {'says': string(s.says) + ' Did you mean {{ .driver }}?'})
- name: suspects
  expression: >-
    (variables.strayConfigs + variables.strayDomains).filter(s, !s.isCertain).map(s,
      {'says': string(s.says), 'given': string(s.driver), 'choices': {{ $driver }} }) +
    variables.mentions.filter(m, m.domain == {{ $driver }} && m.name != '' && !(m.name in m.known.split(', ')) &&
      !m.name.matches({{ toJson .patterns.memorySlice }})).transformList(i, m, i < 64 && !(m.name in m.guarded),
      {'says': m.field + ' names ' + strings.quote(m.name) + ', which no device has.', 'given': string(m.name), 'choices': string(m.known)})
- name: typos
  expression: >-
    variables.suspects.transformList(i, f, i < 64 && f.choices.split(', ').exists(c, size(f.given) - size(c) in [-3, -2, -1, 0, 1, 2, 3] && (
      {{ include "dra-driver.admission.likeness" (list "f.given" "c") }} >= {{ .likeness.typo }} ||
      [[f.given, c].map(name, name.findAll('[A-Za-z0-9]+').join())].exists(bare,
        {{ include "dra-driver.admission.likeness" (list "bare[0]" "bare[1]") }} == 1.0))), f)
{{- end }}

{{/* Quantities, wherever they are. Each may have a least value, and one from which it is too large. */}}
{{- define "dra-driver.admission.sizes" -}}
- name: sizes
  expression: >-
    variables.wellTyped.filter(n, n.rule in variables.tooLargeOf).map(n, {'says': n.field + ' is ',
      'text': string(n.value).trim(), 'least': '1Mi', 'tooLarge': string(variables.tooLargeOf[n.rule])}) +
    variables.ourCapacities.map(c, {'says': c.field + ' is ', 'text': string(c.amount),
      'least': c.name == 'memory' && c.amount != '0' ? '1Mi' : '0Mi',
      'tooLarge': !c.isOurs ? '' : c.name == 'memory' ? {{ toJson .largerThanAnyGpu }} : c.name == 'compute' ? '101' : ''}) +
    variables.selectors.filter(s, s.isOurs).transformMapEntry(i, s, s.text.findAll({{ toJson .patterns.quantityCall }})
      .transformMapEntry(j, call, {'%d %d'.format([i, j]):
        {'says': s.field + ' has ', 'text': call.replace('"', "'").split("'")[1].trim(), 'least': '', 'tooLarge': ''}})
    ).transformList(_, each, each)
# The pattern bounds the digits before the API server parses them.
- name: wrongSizes
  expression: >-
    variables.sizes.map(s, [s.says + strings.quote(s.text) + ', which is ',
      size(s.text) > 80 || !s.text.matches({{ toJson .patterns.quantity }}) || !isQuantity(s.text) ? 'not a quantity. ' + (
        size(s.text) > 80 || !s.text.matches({{ toJson .patterns.wrongUnit }}) ? 'Write it like 10Gi or 512Mi.' :
        [s.text.upperAscii().replace(' ', '').find('[0-9.]+[KMGT]')].map(n, 'Write ' + n.replace('K', 'k') + ' or ' + n + 'i.')[0]) :
      s.least != '' && quantity(s.text).isLessThan(quantity(s.least)) ? 'less than the least allowed, ' + s.least + '. ' + (
        s.text.matches('^[1-9][0-9]*k?$') ?
          'Without a unit it counts bytes: write %dMi.'.format([quantity(s.text).asInteger()]) : 'Write it like 10Gi or 512Mi.') :
      s.tooLarge != '' && !quantity(s.text).isLessThan(quantity(s.tooLarge)) ?
        (s.tooLarge == '101' ? 'a percentage, and must be at most 100.' : 'larger than any GPU. Write it like 10Gi or 512Mi.') : ''
    ]).filter(words, words[1] != '').map(words, {'says': words.join()})
{{- end }}
