apiVersion: v2
name: hopfeed
description: Replicas or shards of the hopfeed sampling server, behind a headless Service
type: application
version: 0.1.0
appVersion: "0.1.0"
# The first in which gRPC probes are stable and `unhealthyPodEvictionPolicy` is on.
kubeVersion: ">=1.27.0-0"
