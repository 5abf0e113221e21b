{{- if .Values.sharding.shards }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "hopfeed.peersName" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "hopfeed.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # A shard is ready only once it has reached its peers, so they need their names before that.
  publishNotReadyAddresses: true
  selector: {{- include "hopfeed.selector" . | nindent 4 }}
  ports:
    - {{ include "hopfeed.grpcPort" . }}
{{- /* A StatefulSet holds one shard's replicas, so that an update takes only one of them at a time. */}}
{{- range $number := until (int .Values.sharding.shards) }}
{{- with dict "shard" $number "Values" $.Values "Release" $.Release "Chart" $.Chart "Capabilities" $.Capabilities }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "hopfeed.shardName" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "hopfeed.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  serviceName: {{ include "hopfeed.peersName" . }}
  # In order, a pod that is not ready would keep the others from being made or updated.
  podManagementPolicy: Parallel
  minReadySeconds: {{ .Values.minReadySeconds }}
  updateStrategy:
    type: {{ .Values.sharding.updateStrategy }}
    {{- if eq .Values.sharding.updateStrategy "RollingUpdate" }}
    # Without it, the controller may bring a pod back in its old form, and must restart it again.
    rollingUpdate: {partition: 0}
    {{- end }}
  selector:
    matchLabels: {{- include "hopfeed.shardSelector" . | nindent 6 }}
  template: {{- include "hopfeed.pod" . | nindent 4 }}
  {{- if or .Values.sharding.copy.volumeClaim .Values.bucket.cacheClaim }}
  # They hold only copies, and each layout has claims of its own.
  persistentVolumeClaimRetentionPolicy: { whenDeleted: Delete, whenScaled: Retain }
  volumeClaimTemplates:
    {{- range $name, $claim := dict "shard" .Values.sharding.copy.volumeClaim "cache" .Values.bucket.cacheClaim }}
    {{- if $claim }}
    - metadata: { name: {{ $name }} }
      spec: {{- merge (deepCopy $claim) (dict "accessModes" (list "ReadWriteOnce")) | toYaml | nindent 8 }}
    {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
