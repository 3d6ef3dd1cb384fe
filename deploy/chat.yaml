# yaml-language-server: $schema=policy.schema.json
#
# A chat product: answers start soon, and stream faster than people read.
#   hotstage serve --config deploy/chat.yaml
model:
  id: HuggingFaceTB/SmolLM2-135M-Instruct
  served_name: smol
  max_context: 4096

classes:
  interactive:
    # Batch sizes follow from these. Under overload, a request that would miss them gets 429.
    slo:
      ttft: 400ms
      ttft_per_1k_tokens: 1s  # A long conversation may take longer to read.
      tpot: 33ms
      max_gap: 250ms
      percentile: 95

routes:
  # Nobody watches an answer that is not streamed, so only its end matters.
  - name: whole-answer
    match:
      stream: false
      header: {x-app: [titles, suggestions]}
    slo: {ttft: none, tpot: none, max_gap: none, completion: 10s}
    max_output_tokens: 128
    on_overload: demote  # Late is better than never.

tenants:
  # When the class is busy, paid gets four times the tokens of any other tenant.
  paid:
    weight: 4
    api_keys:
      # printf %s example-paid-key | sha256sum
      - sha256:50caf929fba120c48edb730c0e630fd9e3d628e16a6dade635b9733be1ce2aa4
  anonymous:  # Every caller without a listed key. Remove it, and they get 401.
    tokens_per_minute: 60000
