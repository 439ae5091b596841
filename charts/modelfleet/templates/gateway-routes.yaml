{{- $name := include "modelfleet.gateway" . -}}
{{- $port := .Values.gateway.service.port -}}
{{- with .Values.gateway.ingress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "modelfleet.gatewayMetadata" $ | nindent 2 }}
  annotations: {{- toYaml .annotations | nindent 4 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - hosts: [{{ required "gateway.ingress.tlsSecret needs gateway.ingress.host" .host | quote }}]
      secretName: {{ quote .tlsSecret }}
  {{- end }}
  rules:
    - http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ $name }}, port: {name: http}}
      {{- with .host }}
      host: {{ quote . }}
      {{- end }}
{{- end }}
{{- end }}
{{- with .Values.gateway.httpRoute }}
{{- if .enabled }}
{{- if not .parentRefs }}
{{- fail "gateway.httpRoute.parentRefs must name the Gateway to attach to" }}
{{- end }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "modelfleet.gatewayMetadata" $ | nindent 2 }}
  annotations: {{- toYaml .annotations | nindent 4 }}
spec:
  parentRefs: {{- toYaml .parentRefs | nindent 4 }}
  {{- with .hostnames }}
  hostnames: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    - backendRefs:
        - {name: {{ $name }}, port: {{ $port }}}
      # No limit: Envoy's default of 15 s would cut streams, and the gateway has deadlines of its own.
      timeouts: {request: 0s}
{{- end }}
{{- end }}
