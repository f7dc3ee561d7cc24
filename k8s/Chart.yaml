apiVersion: v2
name: gpubus
description: Shares GPUs and NPUs between Kubernetes pods and keeps pods off broken ones
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.34.0-0"
