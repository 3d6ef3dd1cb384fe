# A group for each role, with KV over RDMA. The resource's name and the network's are your cluster's.
# The degrees are for GPUs of 80 GB.
policy: |
  model: {id: meta-llama/Llama-3.3-70B-Instruct, max_context: 32768}
  workers:
    tensor_parallel: {prefill: 2, decode: 4}
envSecret: hub-token  # With HF_TOKEN.
prefill: {workers: 2, maxWorkers: 6, group: prefill}
decode: {workers: 1, maxWorkers: 4, group: decode}
groups:
  prefill:
    pods: 2
    maxPods: 6
    resources: {cpu: 8, memory: 192Gi, nvidia.com/gpu: 2, rdma/ib: 1}
    sharedMemory: 16Gi
    capabilities: [IPC_LOCK]
    annotations: {k8s.v1.cni.cncf.io/networks: rdma}
  decode:
    pods: 1
    maxPods: 4
    resources: {cpu: 16, memory: 256Gi, nvidia.com/gpu: 4, rdma/ib: 1}
    sharedMemory: 16Gi
    capabilities: [IPC_LOCK]
    annotations: {k8s.v1.cni.cncf.io/networks: rdma}
modelCache: {size: 500Gi}
