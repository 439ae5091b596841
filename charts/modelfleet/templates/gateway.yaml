{{- $name := include "modelfleet.gateway" . -}}
{{- $gateway := .Values.gateway -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "modelfleet.gatewayMetadata" . | nindent 2 }}
data:
  values.yaml: | {{- include "modelfleet.gatewaySettings" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "modelfleet.gatewayMetadata" . | nindent 2 }}
spec:
  replicas: {{ $gateway.replicas }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "modelfleet.gatewaySelector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "modelfleet.gatewayLabels" . | nindent 8 }}
      annotations:
        checksum/values: {{ include "modelfleet.gatewaySettings" . | sha256sum }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      # The pause before SIGTERM, the drain, and time to exit.
      terminationGracePeriodSeconds: {{ add 5 $gateway.drainSeconds 10 }}
      imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml $gateway.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml $gateway.tolerations | nindent 8 }}
      affinity: {{- toYaml $gateway.affinity | nindent 8 }}
      {{- with $gateway.priorityClassName }}
      priorityClassName: {{ . }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "modelfleet.gatewaySelector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: {{ .Values.image.registry | trimSuffix "/" }}/modelfleet-operator:{{ include "modelfleet.tag" . }}
          args:
            - gateway
            - --values=/etc/modelfleet/values/values.yaml
            {{- if $gateway.keysSecret }}
            - --keys=/etc/modelfleet/keys
            {{- end }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 9090}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 1
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # Proxies learn of a pod's removal after the kubelet does, and send it requests until then.
            preStop:
              sleep: {seconds: 5}
          resources: {{- toYaml $gateway.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: values, mountPath: /etc/modelfleet/values, readOnly: true}
            {{- if $gateway.keysSecret }}
            - {name: keys, mountPath: /etc/modelfleet/keys, readOnly: true}
            {{- end }}
      volumes:
        - name: values
          configMap: {name: {{ $name }}}
        {{- with $gateway.keysSecret }}
        # Optional, so that deleting the Secret revokes every key.
        - name: keys
          secret: {secretName: {{ quote . }}, optional: true}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "modelfleet.gatewayMetadata" . | nindent 2 }}
  annotations: {{- toYaml $gateway.service.annotations | nindent 4 }}
spec:
  type: {{ $gateway.service.type }}
  selector: {{- include "modelfleet.gatewaySelector" . | nindent 4 }}
  ports:
    - name: http
      port: {{ $gateway.service.port }}
      targetPort: http
      {{- with $gateway.service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "modelfleet.gatewayMetadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "modelfleet.gatewaySelector" . | nindent 6 }}
