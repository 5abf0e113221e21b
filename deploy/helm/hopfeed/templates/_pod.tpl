{{/* The template of a pod. For a shard, `.shard` is its number. */}}
{{- define "hopfeed.pod" -}}
{{- $tokenSecret := include "hopfeed.tokenSecret" . -}}
{{- $secrets := or $tokenSecret .Values.tls.secret -}}
{{- $sharding := .Values.sharding -}}
{{- $bucket := .Values.bucket -}}
{{- $labels := include "hopfeed.labels" . | fromYaml -}}
{{- $options := deepCopy .Values -}}
{{- /* A new volume belongs to root. Anyone can write to an emptyDir, and a hostPath keeps its owner. */ -}}
{{- if or $sharding.copy.volumeClaim (omit .Values.scratchVolume "emptyDir" "hostPath") $bucket.cacheClaim (omit $bucket.cacheVolume "emptyDir" "hostPath") }}
  {{- $group := .Values.podSecurityContext.runAsGroup | default 65532 | int }}
  {{- $_ := merge $options (dict "podSecurityContext" (dict "fsGroup" $group "fsGroupChangePolicy" "OnRootMismatch")) }}
{{- end -}}
{{- if $sharding.shards }}
  {{- $_ := merge $labels (include "hopfeed.shardSelector" . | fromYaml) }}
  {{- $_ := merge $options (include "hopfeed.shardDefaults" . | fromYaml) }}
  {{- $_ := set $options "spreadOver" (without .Values.spreadOver $sharding.keepWithin) }}
{{- end -}}
metadata:
  labels: {{- merge $labels .Values.podLabels | toYaml | nindent 4 }}
  {{- $annotations := deepCopy .Values.podAnnotations }}
  {{- if .Values.metrics.annotations }}
    {{- $scheme := ternary "http" "https" (empty .Values.tls.secret) }}
    {{- $_ := merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" "9815" "prometheus.io/scheme" $scheme) }}
  {{- end }}
  {{- with $annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  # Links would put variables such as HOPFEED_PORT among the server's settings.
  enableServiceLinks: false
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: {{ add .Values.drainSeconds 10 }}
  securityContext: {{- toYaml $options.podSecurityContext | nindent 4 }}
  {{- range $key := list "affinity" "imagePullSecrets" "nodeSelector" "priorityClassName" "serviceAccountName" "tolerations" }}
  {{- with get $options $key }}
  {{ $key }}: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- end }}
  {{- with $options.spreadOver }}
  topologySpreadConstraints:
    {{- range . }}
    - topologyKey: {{ quote . }}
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "hopfeed.selector" $ | nindent 10 }}
      # The pods that an update is replacing do not count.
      matchLabelKeys: [{{ if $sharding.shards }}hopfeed/layout{{ else }}pod-template-hash{{ end }}]
    {{- end }}
  {{- end }}
  {{- if $sharding.copy.enabled }}
  initContainers: {{- include "hopfeed.copiers" . | trim | nindent 4 }}
  {{- end }}
  containers:
    - name: hopfeed
      image: {{ include "hopfeed.image" . }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      args: [serve]
      env:
        {{- range $name, $value := include "hopfeed.settings" . | fromYaml }}
        - name: {{ $name }}
          value: {{ quote $value }}
        {{- end }}
        {{- with .Values.env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with $bucket.secret }}
      envFrom:
        - secretRef: { name: {{ quote . }} }
      {{- end }}
      ports:
        - { name: grpc, containerPort: 8815 }
        - { name: metrics, containerPort: 9815 }
      # Health needs no token, and is answered in plaintext beside TLS.
      startupProbe:
        # Downloading or checking a store, or waiting for peers, takes long. A restart would not help.
        grpc: { port: 8815, service: liveness }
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
      securityContext: {{- toYaml .Values.securityContext | nindent 8 }}
      resources: {{- toYaml .Values.resources | nindent 8 }}
      volumeMounts:
        {{- if $sharding.copy.enabled }}
        - { name: shard, mountPath: /stores, readOnly: true }
        {{- else if .Values.stores.volume }}
        - { name: stores, mountPath: /stores, readOnly: true }
        {{- else if not $bucket.urls }}
        - { name: demo, mountPath: /tmp }
        {{- end }}
        {{- if $bucket.urls }}
        - { name: cache, mountPath: /cache }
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
      {{- mergeOverwrite $readOnly . | toYaml | nindent 6 }}
    {{- end }}
    {{- if not (or .Values.stores.volume $bucket.urls) }}
    - name: demo
      emptyDir: { sizeLimit: 256Mi }
    {{- end }}
    {{- if and $bucket.urls (not $bucket.cacheClaim) }}
    - name: cache
      {{- $bucket.cacheVolume | default (dict "emptyDir" dict) | toYaml | nindent 6 }}
    {{- end }}
    {{- if and $sharding.copy.enabled (not $sharding.copy.volumeClaim) }}
    - name: shard
      emptyDir: {}
    {{- end }}
    - name: scratch
      {{- .Values.scratchVolume | default (dict "emptyDir" dict) | toYaml | nindent 6 }}
    {{- if $secrets }}
    - name: secrets
      projected:
        sources:
          {{- with $tokenSecret }}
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
          {{- with $sharding.peerCA.secret }}
          - secret:
              name: {{ quote . }}
              items: [{ key: {{ quote $sharding.peerCA.key }}, path: peer-ca.crt }]
          {{- end }}
    {{- end }}
{{- end }}
