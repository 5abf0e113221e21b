{{- if .Values.disruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "hopfeed.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "hopfeed.labels" . | nindent 4 }}
spec:
  {{- if .Values.sharding.shards }}
  # A group that lacks a shard has no ready pod. So it uses up the budget, which guards the other
  # groups, while its own pods can go.
  {{- end }}
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  # A pod that cannot start must not hold up the draining of its node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "hopfeed.selector" . | nindent 6 }}
{{- end }}
