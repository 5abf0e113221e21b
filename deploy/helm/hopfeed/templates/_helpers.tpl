{{- define "hopfeed.name" -}}
{{- $derived := ternary .Release.Name (printf "%s-hopfeed" .Release.Name) (contains "hopfeed" .Release.Name) -}}
{{- .Values.fullnameOverride | default $derived | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "hopfeed.host" -}}
{{ include "hopfeed.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "hopfeed.image" -}}
"{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
{{- end }}

{{- define "hopfeed.selector" -}}
app.kubernetes.io/name: hopfeed
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "hopfeed.labels" -}}
{{ include "hopfeed.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The name of the Secret with the tokens, or nothing if callers need none. */}}
{{- define "hopfeed.tokenSecret" -}}
{{- if or .Values.token.secret .Values.clientCA.secret .Values.allowAnonymous -}}
{{ .Values.token.secret | default "" }}
{{- else -}}
{{ include "hopfeed.name" . }}-generated-token
{{- end -}}
{{- end }}

{{/* By its name alone, a mesh such as Istio would take the port for plaintext even under TLS. */}}
{{- define "hopfeed.grpcPort" -}}
{ name: grpc, port: 8815, targetPort: grpc, appProtocol: {{ ternary "grpc" "tls" (empty .Values.tls.secret) }} }
{{- end }}

{{/* The server's settings, as a map of environment variables. */}}
{{- define "hopfeed.settings" -}}
{{- if ne (empty .Values.stores.volume) (empty .Values.stores.paths) }}
  {{- fail "set both stores.volume and stores.paths, or neither for the demo graph" }}
{{- end }}
{{- if and .Values.clientCA.secret (not .Values.tls.secret) }}
  {{- fail "clientCA.secret needs the server's own certificate: set tls.secret" }}
{{- end }}
{{- if and .Values.allowAnonymous (or .Values.token.secret .Values.clientCA.secret) }}
  {{- fail "allowAnonymous contradicts token.secret and clientCA.secret: remove it or them" }}
{{- end }}
HOPFEED_LISTEN: "{{ .Values.listenHost }}:8815"
HOPFEED_HTTP: "{{ .Values.listenHost }}:9815"
HOPFEED_DRAIN_TIMEOUT: {{ int .Values.drainSeconds }}s
HOPFEED_SCRATCH: /scratch
{{- $bucket := .Values.bucket }}
{{- if $bucket.urls }}
HOPFEED_CACHE_DIR: /cache
{{- else if or $bucket.secret $bucket.cacheVolume $bucket.cacheClaim }}
  {{- fail "bucket.secret, bucket.cacheVolume and bucket.cacheClaim are for stores in a bucket: set bucket.urls" }}
{{- end }}
{{- if and $bucket.cacheClaim (or $bucket.cacheVolume (not .Values.sharding.shards)) }}
  {{- fail "bucket.cacheClaim is for shards, in place of bucket.cacheVolume: give only an ephemeral bucket.cacheVolume" }}
{{- end }}
{{- $stores := list }}
{{- range .Values.stores.paths }}
  {{- $stores = append $stores (printf "/stores/%s" .) }}
{{- end }}
{{- with concat $stores $bucket.urls }}
HOPFEED_STORES: {{ join ":" . | quote }}
TMPDIR: /scratch
{{- else }}
HOPFEED_DEMO: "true"
{{- end }}
{{- if .Values.allowAnonymous }}
HOPFEED_ALLOW_ANONYMOUS: "true"
{{- end }}
{{- if include "hopfeed.tokenSecret" . }}
HOPFEED_TOKEN_FILE: /etc/hopfeed/token
{{- end }}
{{- if .Values.tls.secret }}
HOPFEED_TLS_CERT: /etc/hopfeed/tls.crt
HOPFEED_TLS_KEY: /etc/hopfeed/tls.key
{{- end }}
{{- if .Values.clientCA.secret }}
HOPFEED_TLS_CLIENT_CA: /etc/hopfeed/client-ca.crt
{{- end }}
{{- if .Values.sharding.shards }}
{{ include "hopfeed.shardSettings" . }}
{{- else if or .Values.sharding.copy.enabled .Values.sharding.peerCA.secret .Values.sharding.hotRows }}
  {{- fail "sharding.copy, sharding.peerCA and sharding.hotRows are for shards: set sharding.shards" }}
{{- end }}
{{- range $flag, $value := .Values.server }}
{{- /* `quote` alone would write a million as 1e+06. */}}
HOPFEED_{{ snakecase $flag | upper }}: {{ toJson $value | trimAll "\"" | quote }}
{{- end }}
{{- end }}
