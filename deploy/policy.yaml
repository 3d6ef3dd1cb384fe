# hotstage serve --config deploy/policy.yaml
model:
  id: HuggingFaceTB/SmolLM2-135M-Instruct
  served_name: smol
  max_context: 4096

classes:
  interactive:
    # Small steps, at once: each answer streams quickly.
    batching: {max_batch_size: 8, max_batch_tokens: 128, max_wait: 0ms}
  batch:
    # Large steps, worth a short wait: more tokens a second in all.
    batching: {max_batch_size: 64, max_batch_tokens: 256, max_wait: 200ms}
