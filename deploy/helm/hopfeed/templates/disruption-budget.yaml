{{- define "hopfeed.budget" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "hopfeed.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .most }}
  # A pod that cannot start must not hold up the draining of its node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- .selector | nindent 6 }}
{{- end }}

{{- if .Values.disruptionBudget.enabled }}
{{- $most := .Values.disruptionBudget.maxUnavailable }}
{{- $root := pick . "Values" "Release" "Chart" }}
{{- range $shard := until (int .Values.sharding.shards) }}
  {{- /* Each shard has its own, which leaves it a replica if it has several. */}}
  {{- if kindIs "string" $most }}
    {{- $most = mulf (trimSuffix "%" $most) $.Values.replicas 0.01 | ceil }}
  {{- end }}
  {{- $of := merge (dict "shard" $shard "most" (sub $.Values.replicas 1 | min $most | max 1)) $root }}
  {{- include "hopfeed.budget" (merge (dict "name" (include "hopfeed.shardName" $of) "selector" (include "hopfeed.shardSelector" $of)) $of) }}
{{- else }}
  {{- include "hopfeed.budget" (merge (dict "name" (include "hopfeed.name" .) "selector" (include "hopfeed.selector" .) "most" $most) $root) }}
{{- end }}
{{- end }}
