# Workers on CPUs, a pod for each. The decode pool autoscales.
policy: |
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  classes:
    interactive:
      slo: {ttft: 2s, tpot: 150ms, max_gap: 1s}
device: cpu
workerCpus: 4
prefill: {workers: 1, maxWorkers: 1, group: cpu}
decode: {workers: 1, maxWorkers: 3, group: cpu}
groups:
  cpu:
    pods: 2
    maxPods: 4
    resources: {cpu: 4, memory: 8Gi}
    sharedMemory: 256Mi
modelCache: {size: 10Gi}
