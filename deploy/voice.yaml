# yaml-language-server: $schema=policy.schema.json
#
# A voice assistant, with document indexing in whatever time is left.
#   hotstage serve --config deploy/voice.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct

classes:
  interactive:
    slo: {ttft: 400ms, tpot: 33ms, max_gap: 250ms}
    batching: {max_wait: 0ms}
  batch:
    slo: {completion: 10m}
    batching:
      order: shortest
      max_kv_share: 0.6  # A new call finds free KV without preempting anything.
    min_share: 0.05  # Indexing never stops altogether.
    on_overload: queue

routes:
  # Speech must start at once and never stall, but needs few tokens a second.
  - name: voice
    match: {header: {x-app: voice}}
    class: interactive
    slo: {ttft: 200ms, tpot: 80ms, max_gap: 150ms, percentile: 99}
    max_output_tokens: 200
  - name: indexing
    match: {header: {x-app: indexer}}
    class: batch
