{{- $name := include "modelfleet.operator" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "modelfleet.operatorLabels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "modelfleet.operatorLabels" . | nindent 4 }}
rules:
  - apiGroups: [modelfleet.dev]
    resources: [inferenceservices]
    verbs: [get, list, watch]
  - apiGroups: [modelfleet.dev]
    resources: [inferenceservices/status]
    verbs: [patch]
  # Where owner references are policed, as on OpenShift, blockOwnerDeletion needs this.
  - apiGroups: [modelfleet.dev]
    resources: [inferenceservices/finalizers]
    verbs: [update]
  - apiGroups: [apps]
    resources: [deployments, controllerrevisions]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [""]
    resources: [pods, nodes]
    verbs: [list, watch]
  # To mark the least loaded pods before a scale-down.
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
  - apiGroups: [""]
    resources: [resourcequotas]
    verbs: [list]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "modelfleet.operatorLabels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
