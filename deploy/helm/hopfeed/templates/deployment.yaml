{{- if not .Values.sharding.shards }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "hopfeed.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "hopfeed.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  minReadySeconds: {{ .Values.minReadySeconds }}
  progressDeadlineSeconds: {{ add 600 .Values.startupSeconds .Values.minReadySeconds }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: {{ .Values.maxSurge }}
  selector:
    matchLabels: {{- include "hopfeed.selector" . | nindent 6 }}
  template: {{- include "hopfeed.pod" . | nindent 4 }}
{{- end }}
