# yaml-language-server: $schema=policy.schema.json
#
# A night's backlog of documents to summarise, with a way in for the odd urgent one.
#   hotstage serve --config deploy/overnight-summaries.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct

classes:
  batch:
    slo: {completion: 8h}
    batching:
      max_wait: 200ms  # Full steps are worth a short wait.
      order: arrival
    min_share: 50%  # The backlog is the main work here.
    max_requests: 20000
    on_overload: queue

routes:
  # With no match, only the base URL /routes/urgent/v1 leads here.
  - name: urgent
    class: interactive
    slo: {ttft: 2s, ttft_per_1k_tokens: 2s, tpot: 100ms, max_gap: 1s}
    on_overload: demote
  - name: summaries
    match: all
    class: batch
    max_output_tokens: 400

tenants:
  # Named by the header x-tenant. While both have work, support gets twice the tokens.
  support: {weight: 2}
  research: {weight: 1}
