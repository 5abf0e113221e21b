{{- $secrets := or .Values.token.secret .Values.tls.secret -}}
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
  template:
    metadata:
      labels: {{- merge (include "hopfeed.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- $annotations := deepCopy .Values.podAnnotations }}
      {{- if .Values.metrics.annotations }}
        {{- $scheme := ternary "http" "https" (empty .Values.tls.secret) }}
        {{- $_ := merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" "9815" "prometheus.io/scheme" $scheme) }}
      {{- end }}
      {{- with $annotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      # Links would put variables such as HOPFEED_PORT among the server's settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 10 }}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $key := list "affinity" "imagePullSecrets" "nodeSelector" "priorityClassName" "serviceAccountName" "tolerations" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      {{- with .Values.spreadOver }}
      topologySpreadConstraints:
        {{- range . }}
        - topologyKey: {{ quote . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "hopfeed.selector" $ | nindent 14 }}
          # The pods that an update is replacing do not count.
          matchLabelKeys: [pod-template-hash]
        {{- end }}
      {{- end }}
      containers:
        - name: hopfeed
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve]
          env:
            {{- range $name, $value := include "hopfeed.settings" . | fromYaml }}
            - name: {{ $name }}
              value: {{ quote $value }}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - { name: grpc, containerPort: 8815 }
            - { name: metrics, containerPort: 9815 }
          # Health needs no token, and is answered in plaintext beside TLS.
          startupProbe:
            grpc: { port: 8815 }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div .Values.startupSeconds 2 }}
          readinessProbe:
            grpc: { port: 8815 }
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            grpc: { port: 8815, service: liveness }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            {{- if .Values.stores.volume }}
            - { name: stores, mountPath: /stores, readOnly: true }
            {{- else }}
            - { name: demo, mountPath: /tmp }
            {{- end }}
            - { name: scratch, mountPath: /scratch }
            {{- if $secrets }}
            - { name: secrets, mountPath: /etc/hopfeed, readOnly: true }
            {{- end }}
      volumes:
        {{- with .Values.stores.volume }}
        - name: stores
          {{- /* A claim that is only read can be attached to several nodes. */}}
          {{- $readOnly := ternary (dict "persistentVolumeClaim" (dict "readOnly" true)) dict (hasKey . "persistentVolumeClaim") }}
          {{- mergeOverwrite $readOnly . | toYaml | nindent 10 }}
        {{- else }}
        - name: demo
          emptyDir: { sizeLimit: 256Mi }
        {{- end }}
        - name: scratch
          {{- .Values.scratchVolume | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        {{- if $secrets }}
        - name: secrets
          projected:
            sources:
              {{- with .Values.token.secret }}
              - secret:
                  name: {{ quote . }}
                  items: [{ key: {{ quote $.Values.token.key }}, path: token }]
              {{- end }}
              {{- with .Values.tls.secret }}
              - secret:
                  name: {{ quote . }}
                  items: [{ key: tls.crt, path: tls.crt }, { key: tls.key, path: tls.key }]
              {{- end }}
              {{- with .Values.clientCA.secret }}
              - secret:
                  name: {{ quote . }}
                  items: [{ key: {{ quote $.Values.clientCA.key }}, path: client-ca.crt }]
              {{- end }}
        {{- end }}
