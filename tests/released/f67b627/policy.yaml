routes: [{name: voice, slo: {ttft: 20s, ttft_per_1k_tokens: 1s, tpot: 9s, max_gap: none}}]
