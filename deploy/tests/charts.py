"""Helm, and the values that the chart is tested with."""

import json

import yaml
from programs import DEPLOY, run, tool

CHART = DEPLOY / "helm/hopfeed"
STORES = {
    "volume": {"persistentVolumeClaim": {"claimName": "graphs"}},
    "paths": ["rings/small", "rings/large"],
}
CLAIM = {"storageClassName": "local", "resources": {"requests": {"storage": "200Gi"}}}
ONE_WRITER = {"accessModes": ["ReadWriteOnce"]}
URLS = ["s3://graphs/rings/small", "s3://graphs/a ring"]
THREE_SHARDS = {"stores": STORES, "replicas": 1, "sharding": {"shards": 3}}
VALUES = {
    "demo": {},
    "secured": {
        "stores": STORES,
        "token": {"secret": "tokens"},
        "tls": {"secret": "certificate"},
        "clientCA": {"secret": "authority"},
        "metrics": {
            "serviceMonitor": {
                "enabled": True,
                "labels": {"release": "prometheus"},
                "endpoint": {
                    "tlsConfig": {
                        "cert": {"secret": {"name": "scraper", "key": "tls.crt"}},
                        "keySecret": {"name": "scraper", "key": "tls.key"},
                    }
                },
            }
        },
    },
    "tuned": {
        "stores": STORES,
        "allowAnonymous": True,
        "server": {
            "threads": 3,
            "paging": "disk",
            "reloadInterval": "30s",
            "chunkBytes": 1_000_000,
            "memory": "1Gi",
            "indexMemory": 500_000_000,
            "tableMemory": "0",
            "scratchSize": "2Gi",
            "maxLease": "10m",
            "clientShare": 0.25,
            "maxBatchEdges": 200_000_000,
            "maxBatchNodes": 50_000_000,
            "maxCalls": 64,
            "queueTimeout": "500ms",
            "stallTimeout": "1m 30s",
            "logFormat": "text",
        },
        "env": [{"name": "HOPFEED_LOG", "value": "hopfeed=debug"}],
        "drainSeconds": 45,
    },
    "placed": {
        "stores": {"volume": {"csi": {"driver": "files.example.org"}}, "paths": ["a graph"]},
        "image": {"repository": "example.org/hopfeed", "tag": "1.0"},
        "imagePullSecrets": [{"name": "registry"}],
        "scratchVolume": {"emptyDir": {"sizeLimit": "70Gi"}},
        "fullnameOverride": "sampler",
        "replicas": 5,
        "maxSurge": "40%",
        "listenHost": "[::]",
        "disruptionBudget": {"maxUnavailable": "20%"},
        "resources": {"limits": {"memory": "64Gi"}},
        "metrics": {"annotations": True},
        "spreadOver": [],
        "nodeSelector": {"example.org/memory": "large"},
        "tolerations": [{"key": "samplers", "operator": "Exists"}],
        "podAnnotations": {"example.org/build": "7"},
        "podLabels": {"team": "graphs"},
        "serviceAccountName": "default",
    },
    "sharded": {
        "stores": STORES,
        "token": {"secret": "tokens"},
        "tls": {"secret": "certificate"},
        "clientCA": {"secret": "authority"},
        "sharding": {
            "shards": 2,
            "hotRows": 2_000_000,
            "relay": True,
            "peerTimeout": "20s",
            "peerCA": {"secret": "authority"},
            "copy": {"enabled": True},
        },
    },
    "bucket": {
        "bucket": {
            "urls": URLS,
            "secret": "keys",
            "cacheVolume": {"ephemeral": {"volumeClaimTemplate": {"spec": CLAIM | ONE_WRITER}}},
        },
    },
    "bucket-shards": {
        "bucket": {"urls": URLS, "cacheClaim": CLAIM},
        "serviceAccountName": "default",
        "replicas": 1,
        "sharding": {"shards": 2},
    },
    "claimed": {
        "stores": STORES,
        "fullnameOverride": "a-name-that-is-as-long-as-the-name-of-any-service-is-allowed-be",
        "replicas": 1,
        "sharding": {
            "shards": 3,
            "topology": "whole",
            "copy": {"enabled": True, "volumeClaim": CLAIM},
            "keepWithin": "",
        },
    },
}


def helm(*arguments, values, call=run):
    return call(tool("helm"), *arguments, CHART, "--values=-", input=json.dumps(values))


def all_of(kind, values):
    documents = yaml.safe_load_all(helm("template", "hopfeed", values=values))
    return [document for document in documents if document["kind"] == kind]


def rendered(values):
    """The chart's objects, by kind. Of several shards, it has the last."""
    documents = yaml.safe_load_all(helm("template", "hopfeed", values=values))
    return {document["kind"]: document for document in documents}


def pod_of(values):
    objects = rendered(values)
    (kind,) = objects.keys() & {"Deployment", "StatefulSet"}
    return objects[kind]["spec"]["template"]["spec"]
