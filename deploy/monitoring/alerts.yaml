# Prometheus rules. `job` tells one cluster from another. Each alert has an entry in docs/runbook.md.
groups:
  - name: hotstage
    rules:
      # How many times faster than its percentile allows a route is missing its targets.
      - record: hotstage:burn_rate:5m
        expr: |
          sum by (job, route) (rate(hotstage_bad_requests_total[5m]))
          / sum by (job, route) (rate(hotstage_bad_requests_total[5m]) + rate(hotstage_good_requests_total[5m]))
          / (1 - max by (job, route) (hotstage_target_ratio))
      - record: hotstage:burn_rate:1h
        expr: |
          sum by (job, route) (rate(hotstage_bad_requests_total[1h]))
          / sum by (job, route) (rate(hotstage_bad_requests_total[1h]) + rate(hotstage_good_requests_total[1h]))
          / (1 - max by (job, route) (hotstage_target_ratio))
      - record: hotstage:pool_knee
        expr: avg by (job, role) (hotstage_pool_knee)

      - alert: HotstageFastBurn
        expr: hotstage:burn_rate:5m > 6 and hotstage:burn_rate:1h > 2
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "Route {{ $labels.route }} misses its targets over six times as often as it may."
          runbook: docs/runbook.md#hotstagefastburn
      - alert: HotstageSlowBurn
        expr: hotstage:burn_rate:1h > 1
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: "Route {{ $labels.route }} has been short of its percentile for an hour."
          runbook: docs/runbook.md#hotstageslowburn
      - alert: HotstageKneeMoved
        expr: avg_over_time(hotstage:pool_knee[30m]) < 0.7 * avg_over_time(hotstage:pool_knee[1d] offset 1h)
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "The {{ $labels.role }} pool's largest timely batch has shrunk by 30% or more."
          runbook: docs/runbook.md#hotstagekneemoved
      - alert: HotstageTransportFellBack
        expr: sum by (job) (increase(hotstage_kv_fallbacks_total[10m])) > 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: KV is moving by a slower transport than it should.
          runbook: docs/runbook.md#hotstagetransportfellback
      - alert: HotstagePoolEmpty
        expr: max by (job, role) (hotstage_pool_workers) == 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "The {{ $labels.role }} pool has no worker."
          runbook: docs/runbook.md#hotstagepoolempty
