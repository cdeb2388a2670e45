{{- $this := list $ "agent" }}
{{- $agent := .Values.agent -}}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "aliquot.metadata" $this | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "aliquot.selector" $this | nindent 6 }}
  template:
    metadata: {{- include "aliquot.podMetadata" $this | nindent 6 }}
    spec: {{- include "aliquot.podSpec" $this | nindent 6 }}
      nodeSelector: {{ merge (dict "aliquot.io/agent" "true") ($agent.nodeSelector | default dict) | toJson }}
      {{- with $agent.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      # The driver names processes by their PID on the host.
      hostPID: true
      securityContext: {runAsUser: 0, runAsGroup: 0}
      {{- with $agent.cdiCommand }}
      initContainers:
        - name: cdi-spec
          image: {{ include "aliquot.image" $ | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          command: {{ concat (list "nsenter" "--target=1" "--mount" "--") . | toJson }}
          resources: {{ $agent.resources | default dict | toJson }}
          securityContext: {privileged: true}
      {{- end }}
      containers:
        - {{- include "aliquot.container" $this | nindent 10 }}
          args:
            - {{ printf "--state-dir=%s" $agent.stateDir | quote }}
            {{- range $agent.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          ports:
            - {name: metrics, containerPort: 9394}
          {{- include "aliquot.probes" (list "metrics" "HTTP") | nindent 10 }}
          # To see every card and MIG instance, and to make its sockets in the kubelet's folder under SELinux.
          securityContext: {privileged: true}
          volumeMounts:
            - {name: state, mountPath: {{ quote $agent.stateDir }}}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: static-cdi, mountPath: /etc/cdi, readOnly: true}
            - {name: dynamic-cdi, mountPath: /var/run/cdi}
      volumes:
        - {name: state, hostPath: {path: {{ quote $agent.stateDir }}, type: DirectoryOrCreate}}
        - {name: device-plugins, hostPath: {path: {{ printf "%s/device-plugins" $agent.kubeletDir | quote }}, type: Directory}}
        - {name: static-cdi, hostPath: {path: /etc/cdi, type: DirectoryOrCreate}}
        - {name: dynamic-cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
