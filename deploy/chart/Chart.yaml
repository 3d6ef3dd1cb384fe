apiVersion: v2
name: hotstage
description: A Hotstage cluster, as a KubeRay RayService
version: 0.1.0
appVersion: 0.1.0
