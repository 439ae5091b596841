{{- $name := include "modelfleet.operator" . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "modelfleet.operatorLabels" . | nindent 4 }}
data:
  values.yaml: | {{- include "modelfleet.settings" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "modelfleet.operatorLabels" . | nindent 4 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels: {{- include "modelfleet.operatorSelector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "modelfleet.operatorLabels" . | nindent 8 }}
      annotations:
        checksum/values: {{ include "modelfleet.settings" . | sha256sum }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml .Values.operator.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.operator.tolerations | nindent 8 }}
      affinity: {{- toYaml .Values.operator.affinity | nindent 8 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "modelfleet.operatorSelector" . | nindent 14 }}
      {{- with .Values.operator.priorityClassName }}
      priorityClassName: {{ . }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ .Values.image.registry | trimSuffix "/" }}/modelfleet-operator:{{ include "modelfleet.tag" . }}
          args: [operator, --values=/etc/modelfleet/values.yaml, --health-port=8081]
          ports:
            - {name: health, containerPort: 8081}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 1
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 20
            timeoutSeconds: 10
          resources: {{- toYaml .Values.operator.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: values, mountPath: /etc/modelfleet, readOnly: true}
      volumes:
        - name: values
          configMap: {name: {{ $name }}}
