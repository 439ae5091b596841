{{- define "modelfleet.operator" -}}
{{ .Release.Name | trunc 53 | trimSuffix "-" }}-operator
{{- end }}

{{- define "modelfleet.operatorSelector" -}}
app.kubernetes.io/name: modelfleet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: operator
{{- end }}

{{- define "modelfleet.operatorLabels" -}}
{{ include "modelfleet.operatorSelector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* `--set image.tag=7` gives a number. */}}
{{- define "modelfleet.tag" -}}
{{ .Values.image.tag | default .Chart.AppVersion | toString }}
{{- end }}

{{/* What the operator reads: the values, with the tag settled. */}}
{{- define "modelfleet.settings" -}}
{{- $settings := omit (deepCopy .Values) "operator" "monitoring" "crd" "imagePullSecrets" }}
{{- $_ := set $settings.image "tag" (include "modelfleet.tag" .) }}
{{- $_ := set $settings "releaseNamespace" .Release.Namespace }}
{{- $_ = set $settings "gateway" (dict "url" (include "modelfleet.gatewayUrl" .)) }}
{{- toYaml $settings }}
{{- end }}
