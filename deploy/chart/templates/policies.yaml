{{- define "aliquot.policyHead" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- include "aliquot.clusterMetadata" . | nindent 2 }}
spec:
  policyName: aliquot-{{ index . 1 }}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- include "aliquot.clusterMetadata" . | nindent 2 }}
{{- end }}

{{/* The keys of the annotations, and of the labels, that the request adds, changes or removes. */}}
{{- define "aliquot.changes" -}}
{{- range list "annotations" "labels" }}
- name: {{ . }}
  expression: >-
    [dyn(object.metadata.?{{ . }}.orValue({}))].map(new,
      [dyn(oldObject == null ? {} : oldObject.metadata.?{{ . }}.orValue({}))].map(old,
        new.filter(key, !(key in old) || old[key] != new[key]) + old.filter(key, !(key in new))))[0][0]
{{- end }}
{{- end }}

{{- if .Values.policies.enabled }}
{{- $scheduler := include "aliquot.user" (list $ "scheduler") }}
{{- $observer := include "aliquot.user" (list $ "observer") }}
{{- $agent := include "aliquot.user" (list $ "agent") -}}
{{ include "aliquot.policyHead" (list $ "pod-records") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # A status update and a Binding can write annotations too.
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods, pods/status, pods/binding, bindings]
  matchConditions:
    - {name: not-the-scheduler, expression: "request.userInfo.username != '{{ $scheduler }}'"}
  variables: {{- include "aliquot.changes" . | nindent 4 }}
    - name: wasBound
      expression: oldObject != null && has(oldObject.spec.nodeName)
  validations:
    - expression: >-
        !variables.annotations.exists(key, key in [
          'aliquot.io/grants', 'aliquot.io/charged', 'aliquot.io/nomination', 'aliquot.io/resize-status'])
      message: >-
        Only Aliquot's scheduler may write aliquot.io/grants, aliquot.io/charged, aliquot.io/nomination or aliquot.io/resize-status.
      reason: Forbidden
    - expression: >-
        !variables.annotations.exists(key, key in ['aliquot.io/refused', 'aliquot.io/resize-report']) ||
        request.userInfo.username == '{{ $agent }}'
      message: Only Aliquot's agent may write aliquot.io/refused or aliquot.io/resize-report.
      reason: Forbidden
    # These count as a grant where there is none. HAMi and KAI write them before they bind.
    - expression: >-
        !(variables.labels.exists(key, key == 'runai-gpu-group' || key.startsWith('runai-gpu-group/')) ||
          variables.annotations.exists(key, key in [
            'hami.io/vgpu-devices-allocated', 'hami.io/remote-gpu-devices-allocated', 'hami.io/lupine-endpoint'])) ||
        (!variables.wasBound &&
          authorizer.group('').resource('pods').subresource('binding').namespace(request.namespace).check('create').allowed())
      message: Only a scheduler may write HAMi's or KAI's record of a pod's cards, and only until the pod is bound.
      reason: Forbidden
    - expression: >-
        !variables.wasBound || !variables.annotations.exists(key, key in [
          'gpu-fraction', 'gpu-memory', 'gpu-fraction-num-devices', 'gpu-fraction-container-name',
          'aliquot.io/gpumem-ceiling'])
      message: A pod's GPU fraction or ceiling cannot change once it is bound. `aliquot resize` changes its grant.
      reason: Forbidden
---
{{ include "aliquot.policyHead" (list $ "idle-mark") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods, pods/status, pods/binding, bindings]
  matchConditions:
    - name: mark-changed
      expression: >-
        object.metadata.?annotations[?'aliquot.io/idle-since'].orValue('') !=
          (oldObject == null ? '' : oldObject.metadata.?annotations[?'aliquot.io/idle-since'].orValue(''))
  validations:
    - expression: request.userInfo.username == '{{ $agent }}'
      message: Only Aliquot's agent may write aliquot.io/idle-since.
      reason: Forbidden
---
{{ include "aliquot.policyHead" (list $ "node-records") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - name: cards-written
      expression: >-
        object.metadata.?annotations[?'aliquot.io/cards'].hasValue() && (oldObject == null ||
          oldObject.metadata.?annotations[?'aliquot.io/cards'].orValue('') != object.metadata.annotations['aliquot.io/cards'])
  validations:
    # Whoever may remove this policy is let through, so that a backup can be restored.
    - expression: >-
        request.userInfo.username == '{{ $agent }}' ||
        authorizer.group('admissionregistration.k8s.io').resource('validatingadmissionpolicies').check('delete').allowed()
      message: Only Aliquot's agent may write aliquot.io/cards.
      reason: Forbidden
---
{{ include "aliquot.policyHead" (list $ "observer-record") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - name: the-observer-or-its-record
      expression: >-
        request.userInfo.username == '{{ $observer }}' ||
        object.metadata.?annotations[?'aliquot.io/observed'].hasValue() && (oldObject == null ||
          oldObject.metadata.?annotations[?'aliquot.io/observed'].orValue('') != object.metadata.annotations['aliquot.io/observed'])
  variables: {{- include "aliquot.changes" . | nindent 4 }}
    - name: isObserver
      expression: request.userInfo.username == '{{ $observer }}'
  validations:
    - expression: >-
        variables.isObserver ||
        authorizer.group('admissionregistration.k8s.io').resource('validatingadmissionpolicies').check('delete').allowed()
      message: Only Aliquot's observer may write aliquot.io/observed.
      reason: Forbidden
    - expression: >-
        !variables.isObserver || (
          object.spec == oldObject.spec && variables.labels == [] &&
          variables.annotations.all(key, key == 'aliquot.io/observed') &&
          object.metadata.?finalizers.orValue([]) == oldObject.metadata.?finalizers.orValue([]) &&
          object.metadata.?ownerReferences.orValue([]) == oldObject.metadata.?ownerReferences.orValue([]) &&
          object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]))
      message: An observer may change only aliquot.io/observed, on its own node.
      reason: Forbidden
---
{{ include "aliquot.policyHead" (list $ "own-writes") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, nodes]}
  matchConditions:
    - {name: ours, expression: "request.userInfo.username in ['{{ $scheduler }}', '{{ $agent }}']"}
  variables: {{- include "aliquot.changes" . | nindent 4 }}
    - name: isAgent
      expression: request.userInfo.username == '{{ $agent }}'
    # The scheduler takes a Job's own finalizer from a victim, so that the eviction counts as no failure.
    - name: finalizers
      expression: >-
        [dyn(object), dyn(oldObject)].map(each, each.metadata.?finalizers.orValue([]).filter(name,
          variables.isAgent || name != 'batch.kubernetes.io/job-tracking'))
  validations:
    - expression: >-
        object.spec == oldObject.spec &&
        variables.labels.all(key, key == 'aliquot.io/cards-in-use' && !variables.isAgent) &&
        variables.finalizers[0] == variables.finalizers[1] &&
        object.metadata.?ownerReferences.orValue([]) == oldObject.metadata.?ownerReferences.orValue([]) &&
        variables.annotations.all(key, variables.isAgent ?
          key in ['aliquot.io/cards', 'aliquot.io/refused', 'aliquot.io/resize-report', 'aliquot.io/idle-since'] :
          key.startsWith('aliquot.io/') || key.startsWith('hami.io/') || key in [
            'cluster-autoscaler.kubernetes.io/safe-to-evict', 'karpenter.sh/do-not-disrupt',
            'controller.kubernetes.io/pod-deletion-cost'])
      message: Aliquot may change only its own annotations.
      reason: Forbidden
    - expression: >-
        !variables.isAgent || request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]).exists(node,
          node == (request.kind.kind == 'Node' ? object.metadata.name : dyn(object.spec).?nodeName.orValue('')))
      message: An agent may write only to its own node and the pods on it.
      reason: Forbidden
---
{{ include "aliquot.policyHead" (list $ "claim-writes") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [UPDATE], resources: [resourceclaims]}
  matchConditions:
    - {name: the-scheduler, expression: "request.userInfo.username == '{{ $scheduler }}'"}
  variables: {{- include "aliquot.changes" . | nindent 4 }}
    - name: otherFinalizers
      expression: >-
        [dyn(object), dyn(oldObject)].map(each, each.metadata.?finalizers.orValue([]).filter(name,
          name != 'resource.kubernetes.io/delete-protection'))
  validations:
    # A claim's spec cannot change.
    - expression: >-
        variables.labels == [] && variables.annotations.all(key, key == 'aliquot.io/fence') &&
        variables.otherFinalizers[0] == variables.otherFinalizers[1] &&
        object.metadata.?ownerReferences.orValue([]) == oldObject.metadata.?ownerReferences.orValue([])
      message: Aliquot may change only a claim's status, the scheduler's finalizer and aliquot.io/fence.
      reason: Forbidden
---
{{ include "aliquot.policyHead" (list $ "group-status") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [scheduling.k8s.io]
        apiVersions: [v1beta1, v1alpha3, v1alpha2]
        operations: [UPDATE]
        resources: [podgroups/status, compositepodgroups/status]
  matchConditions:
    - {name: the-scheduler, expression: "request.userInfo.username == '{{ $scheduler }}'"}
  variables: {{- include "aliquot.changes" . | nindent 4 }}
    - {name: statuses, expression: "[dyn(object), dyn(oldObject)].map(group, has(group.status) ? group.status : dyn({}))"}
    - name: otherConditions
      expression: >-
        variables.statuses.map(status, status.?conditions.orValue([]).filter(c, !(c.type in [
          'PodGroupScheduled', 'PodGroupInitiallyScheduled', 'CompositePodGroupInitiallyScheduled', 'DisruptionTarget'
        ])).map(c, [c.type, c.status, c.?reason.orValue(''), c.?message.orValue('')]))
  validations:
    - expression: >-
        variables.annotations == [] && variables.labels == [] &&
        variables.otherConditions[0] == variables.otherConditions[1] &&
        variables.statuses.all(one, one.all(key,
          key == 'conditions' || variables.statuses.all(other, key in other && other[key] == one[key])))
      message: Aliquot may change only the scheduler's conditions of a pod group.
      reason: Forbidden
---
{{ include "aliquot.policyHead" (list $ "suspend") }}
{{- $suspendable := .Files.Get "files/suspend-fields.yaml" | fromYaml }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      {{- range keys $suspendable | sortAlpha }}
      {{- $name := splitn "." 2 . }}
      - {apiGroups: [{{ $name._1 }}], apiVersions: ["*"], operations: [UPDATE], resources: [{{ $name._0 }}]}
      {{- end }}
  matchConditions:
    - {name: the-scheduler, expression: "request.userInfo.username == '{{ $scheduler }}'"}
  variables: {{- include "aliquot.changes" . | nindent 4 }}
    - name: field
      expression: >-
        {{ toJson $suspendable }}[request.resource.resource + '.' + request.resource.group]
    # Each of the next three holds the new value, and then the old one.
    - {name: objects, expression: "[dyn(object), dyn(oldObject)]"}
    - {name: specs, expression: "variables.objects.map(each, has(each.spec) ? each.spec : dyn({}))"}
    - name: parents
      expression: "variables.specs.map(spec, variables.field.size() != 3 || variables.field[0] != 'spec' ? spec :
        variables.field[1] in spec ? spec[variables.field[1]] : dyn({}))"
    - {name: inSpec, expression: "variables.field[0] == 'spec'"}
    - name: suspended
      expression: "variables.parents.map(parent, 'suspend' in parent && parent.suspend == true)"
    - name: requeued
      expression: "variables.objects.map(each, each.metadata.?annotations[?'aliquot.io/requeued'].hasValue())"
    - name: createdForKueue
      expression: "oldObject.metadata.?labels[?'kueue.x-k8s.io/queue-name'].hasValue() &&
        oldObject.metadata.?generation.orValue(0) == 1"
  validations:
    - expression: >-
        variables.labels == [] &&
        variables.annotations.all(key, variables.inSpec ? key == 'aliquot.io/requeued' :
          key == variables.field[2] && object.metadata.?annotations[?key].hasValue()) &&
        object.metadata.?finalizers.orValue([]) == oldObject.metadata.?finalizers.orValue([]) &&
        object.metadata.?ownerReferences.orValue([]) == oldObject.metadata.?ownerReferences.orValue([]) &&
        variables.specs.all(one, one.all(key, (variables.inSpec && key == variables.field[1]) ||
          variables.specs.all(other, key in other && other[key] == one[key]))) &&
        variables.parents.all(one, one.all(key, key == 'suspend' ||
          variables.parents.all(other, key in other && other[key] == one[key])))
      message: Aliquot may change only the field that suspends a workload.
      reason: Forbidden
    - expression: "!variables.suspended[1] || variables.requeued[1] ||
        ((variables.suspended[0] || variables.createdForKueue) && !variables.requeued[0])"
      message: Aliquot may resume only a workload that it has requeued, or that was created suspended for Kueue.
      reason: Forbidden
---
{{ include "aliquot.policyHead" (list $ "placeholders") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ include "aliquot.demandNamespace" $ | quote }}}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods, pods/binding]}
  matchConditions:
    - {name: the-scheduler, expression: "request.userInfo.username == '{{ $scheduler }}'"}
  variables:
    - {name: spec, expression: dyn(object).spec}
  validations:
    - expression: >-
        request.kind.kind == 'Pod' && variables.spec.schedulerName == 'aliquot-placeholder' &&
        !has(variables.spec.nodeName) && !has(variables.spec.volumes) && !has(variables.spec.initContainers) &&
        !has(variables.spec.resourceClaims) && !variables.spec.?automountServiceAccountToken.orValue(true) &&
        variables.spec.containers.all(c, c.image == 'placeholder.invalid/never-runs' && !has(c.command) && !has(c.args))
      message: Aliquot's scheduler may create only placeholder pods, which never run, and may not bind them.
      reason: Forbidden
---
{{ include "aliquot.policyHead" (list $ "agent-events") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [events]}
  matchConditions:
    - {name: the-agent, expression: "request.userInfo.username in ['{{ $agent }}', '{{ $observer }}']"}
  validations:
    # An event does not say which node its pod is on.
    - expression: >-
        object.?reason.orValue('').startsWith('Gpu') && object.?source.?component.orValue('') == 'aliquot' &&
        (object.involvedObject.?kind.orValue('') == 'Pod' || (object.involvedObject.?kind.orValue('') == 'Node' &&
          object.involvedObject.?name.orValue('') in
            request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])))
      message: An agent may record only its own events, about pods and its own node.
      reason: Forbidden
---
{{ include "aliquot.policyHead" (list $ "node-name") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - {name: has-a-node, expression: has(object.spec.nodeName)}
    - name: not-exempt
      expression: '!(request.namespace in {{ .Values.exemptNamespaces | default list | toJson }})'
    # A static pod runs whether or not its mirror is let in, and only then is it counted.
    - {name: no-mirror, expression: "!('system:nodes' in request.userInfo.groups)"}
  validations:
    - expression: |-
        !(
          {{- .Files.Get "files/gpu-pod.cel" | trim | nindent 10 }}
        )
      message: >-
        A GPU pod with spec.nodeName would be given no card. Use the nodeSelector kubernetes.io/hostname instead, or add
        its namespace to the exemptNamespaces of Aliquot's chart.
      reason: Forbidden
{{- end }}
