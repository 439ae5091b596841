{{- range $name, $own := .Values.models }}
{{- $fields := mergeOverwrite (deepCopy $.Values.defaults) $own }}
{{- $_ := required (printf "models.%s.model is missing: give a hub id, or an s3://, oci:// or pvc:// address" $name) $fields.model }}
---
apiVersion: modelfleet.dev/v1alpha1
kind: InferenceService
metadata:
  name: {{ quote $name }}
  namespace: {{ quote $.Release.Namespace }}
  {{- with $fields.metadata }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
spec: {{- omit $fields "metadata" | toYaml | nindent 2 }}
{{- end }}
