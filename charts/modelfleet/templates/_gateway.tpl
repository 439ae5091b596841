{{- define "modelfleet.gateway" -}}
{{ .Release.Name | trunc 53 | trimSuffix "-" }}-gateway
{{- end }}

{{- define "modelfleet.gatewaySelector" -}}
app.kubernetes.io/name: modelfleet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: gateway
{{- end }}

{{- define "modelfleet.gatewayLabels" -}}
{{ include "modelfleet.gatewaySelector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "modelfleet.gatewayMetadata" -}}
name: {{ include "modelfleet.gateway" . }}
namespace: {{ .Release.Namespace }}
labels: {{- include "modelfleet.gatewayLabels" . | nindent 2 }}
{{- end }}

{{/* Where clients reach the gateway. A wildcard host is no address. */}}
{{- define "modelfleet.gatewayUrl" -}}
{{- $gateway := .Values.gateway }}
{{- $routeHost := first $gateway.httpRoute.hostnames | default "*" }}
{{- if $gateway.url }}
  {{- if not (regexMatch "^https?://[^/]" $gateway.url) }}
    {{- fail "gateway.url must start with http:// or https://" }}
  {{- end }}
  {{- trimSuffix "/" $gateway.url }}
{{- else if and $gateway.ingress.enabled (not (hasPrefix "*" ($gateway.ingress.host | default "*"))) }}
  {{- printf "%s://%s" (empty $gateway.ingress.tlsSecret | ternary "http" "https") $gateway.ingress.host }}
{{- else if and $gateway.httpRoute.enabled (not (hasPrefix "*" $routeHost)) }}
  {{- printf "https://%s" $routeHost }}
{{- else }}
  {{- printf "http://%s.%s.svc" (include "modelfleet.gateway" .) .Release.Namespace }}
  {{- if ne (int $gateway.service.port) 80 }}:{{ $gateway.service.port }}{{ end }}
{{- end }}
{{- end }}

{{/* What the gateway reads. It is kept small, because a change restarts the pods. */}}
{{- define "modelfleet.gatewaySettings" -}}
{{- $gateway := pick .Values.gateway "queue" "silenceTimeout" "maxBodySize" "drainSeconds" }}
{{- toYaml (dict "namespaces" (.Values.namespaces | default list) "gateway" $gateway) }}
{{- end }}
