{{- $name := include "modelfleet.gateway" . -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "modelfleet.gatewayMetadata" . | nindent 2 }}
{{- range $namespace := .Values.namespaces | default (list "") | uniq }}
{{- $kind := empty $namespace | ternary "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "modelfleet.gatewayLabels" $ | nindent 4 }}
rules:
  - apiGroups: [modelfleet.dev]
    resources: [inferenceservices]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "modelfleet.gatewayLabels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace }}}
{{- end }}
