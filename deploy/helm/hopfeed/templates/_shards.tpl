{{/*
A hash of all that the shards of a group must agree on. It is in their names, so a change to any of
it makes a new group, whose pods never meet the old ones.

The claim is here because a StatefulSet cannot change it, and the name because it is cut short.
*/}}
{{- define "hopfeed.layout" -}}
{{- $values := .Values -}}
{{- $token := dict "secret" (include "hopfeed.tokenSecret" .) "key" $values.token.key -}}
{{- $access := list $token $values.tls $values.clientCA $values.sharding.peerCA -}}
{{- $layout := list (include "hopfeed.name" .) $values.stores $values.sharding.shards $values.sharding.copy $access -}}
{{- with $values.bucket.urls }}
  {{- $layout = concat $layout (list . $values.bucket.cacheClaim) }}
{{- end -}}
{{- $layout | toJson | sha256sum | trunc 6 -}}
{{- end }}

{{/* A StatefulSet whose name has over 52 characters cannot make its pods. */}}
{{- define "hopfeed.shardName" -}}
{{ include "hopfeed.name" . | trunc 40 | trimSuffix "-" }}-{{ include "hopfeed.layout" . }}-s{{ .shard }}
{{- end }}

{{- define "hopfeed.groupSelector" -}}
{{ include "hopfeed.selector" . }}
hopfeed/layout: {{ include "hopfeed.layout" . | quote }}
{{- end }}

{{- define "hopfeed.shardSelector" -}}
{{ include "hopfeed.groupSelector" . }}
hopfeed/shard: {{ quote .shard }}
{{- end }}

{{- define "hopfeed.peersName" -}}
{{ include "hopfeed.name" . | trunc 57 | trimSuffix "-" }}-peers
{{- end }}

{{- define "hopfeed.peersHost" -}}
{{ include "hopfeed.peersName" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{/* The value of --peers. */}}
{{- define "hopfeed.peers" -}}
{{- $scheme := ternary "grpc" "grpc+tls" (empty .Values.tls.secret) }}
{{- $host := include "hopfeed.peersHost" . }}
{{- range $shard := until (int .Values.sharding.shards) }}
  {{- $name := include "hopfeed.shardName" (merge (dict "shard" $shard) (pick $ "Values" "Release")) }}
  {{- if $shard }},{{ end }}
  {{- range $replica := until (int $.Values.replicas) }}
    {{- if $replica }}|{{ end }}{{ $scheme }}://{{ $name }}-{{ $replica }}.{{ $host }}:8815
  {{- end }}
{{- end }}
{{- end }}

{{- define "hopfeed.shardSettings" -}}
{{- $sharding := .Values.sharding }}
{{- if not (or .Values.stores.paths .Values.bucket.urls) }}
  {{- fail "the demo graph cannot be sharded: set bucket.urls, or stores.volume and stores.paths" }}
{{- end }}
{{- if and $sharding.copy.enabled (not .Values.stores.paths) }}
  {{- fail "sharding.copy is for stores.volume, and a shard downloads its own files: see bucket.cacheClaim" }}
{{- end }}
{{- if semverCompare "<1.28.0-0" .Capabilities.KubeVersion.Version }}
  {{- fail "shards need Kubernetes 1.28, where a pod is labelled with its index" }}
{{- end }}
{{- if and $sharding.peerCA.secret (not .Values.tls.secret) }}
  {{- fail "sharding.peerCA.secret needs the shards' own certificate: set tls.secret" }}
{{- end }}
{{- if and $sharding.copy.volumeClaim (not $sharding.copy.enabled) }}
  {{- fail "sharding.copy.volumeClaim is for a copy: set sharding.copy.enabled" }}
{{- end }}
HOPFEED_SHARD: {{ quote .shard }}
HOPFEED_PEERS: {{ include "hopfeed.peers" . | quote }}
HOPFEED_TOPOLOGY: {{ $sharding.topology }}
HOPFEED_HOT_ROWS: {{ toJson $sharding.hotRows | trimAll "\"" | quote }}
{{- if $sharding.relay }}
HOPFEED_RELAY: "true"
{{- end }}
HOPFEED_PEER_TIMEOUT: {{ quote $sharding.peerTimeout }}
{{- if $sharding.peerCA.secret }}
HOPFEED_TLS_CA: /etc/hopfeed/peer-ca.crt
{{- end }}
{{- end }}

{{/* Values that a shard has unless the user gives others. */}}
{{- define "hopfeed.shardDefaults" -}}
affinity:
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      {{- range without .Values.spreadOver .Values.sharding.keepWithin | concat (list "kubernetes.io/hostname") | uniq }}
      - weight: 100
        podAffinityTerm:
          topologyKey: {{ quote . }}
          labelSelector:
            matchLabels: {{- include "hopfeed.shardSelector" $ | nindent 14 }}
      {{- end }}
{{- with .Values.sharding.keepWithin }}
  podAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        podAffinityTerm:
          topologyKey: {{ quote . }}
          labelSelector:
            matchLabels: {{- include "hopfeed.groupSelector" $ | nindent 14 }}
{{- end }}
{{- end }}

{{/* An init container for each store. The image has no shell in which to loop. */}}
{{- define "hopfeed.copiers" -}}
{{- range $number, $path := .Values.stores.paths }}
- name: copy-{{ $number }}
  image: {{ include "hopfeed.image" $ }}
  imagePullPolicy: {{ $.Values.image.pullPolicy }}
  args:
    - shard
    - {{ printf "/source/%s" $path | quote }}
    - {{ printf "--to=/stores/%s" $path | quote }}
    - --shard={{ $.shard }}
    - --shards={{ int $.Values.sharding.shards }}
    {{- if eq $.Values.sharding.topology "whole" }}
    - --topology
    {{- end }}
  terminationMessagePolicy: FallbackToLogsOnError
  securityContext: {{- toYaml $.Values.securityContext | nindent 4 }}
  resources: {{- toYaml $.Values.resources | nindent 4 }}
  volumeMounts:
    - { name: stores, mountPath: /source, readOnly: true }
    - { name: shard, mountPath: /stores }
{{- end }}
{{- end }}
