# yaml-language-server: $schema=policy.schema.json
#
# Inline completions in an editor, beside its chat panel.
#   hotstage serve --config deploy/code-completion.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct  # Put your code model here.

classes:
  interactive:
    slo: {ttft: 300ms, tpot: 25ms}
    batching: {max_wait: 0ms}
  assistant:  # Ranks below interactive, and above batch.
    slo: {ttft: 1s, ttft_per_1k_tokens: 1s, tpot: 50ms}
    min_share: 20%

routes:
  # A suggestion that comes after the next keystroke is of no use, so it is short or refused.
  - name: inline
    match: {endpoint: completions, max_prompt_tokens: 2048}
    slo: {completion: 1500ms}
    max_output_tokens: 48
    on_overload: refuse
  # The chat panel, and completions with a prompt too long to be quick.
  - name: panel
    match: all
    class: assistant
    on_overload: queue
