{{/*
A binding to the operator, then its role up to the rules, which the caller goes on with.
Takes the root, a name, and a namespace or "" for the whole cluster.
*/}}
{{- define "modelfleet.operatorRole" }}
{{- $root := index . 0 }}
{{- $name := index . 1 }}
{{- $namespace := index . 2 }}
{{- $kind := $namespace | empty | ternary "ClusterRole" "Role" }}
{{- range $suffix := list "Binding" "" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}{{ $suffix }}
metadata:
  name: {{ $name }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "modelfleet.operatorLabels" $root | nindent 4 }}
{{- if $suffix }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "modelfleet.operator" $root }}
    namespace: {{ quote $root.Release.Namespace }}
{{- end }}
{{- end }}
rules:
{{- end }}
