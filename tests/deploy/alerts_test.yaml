rule_files: [../../deploy/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a route within its percentile raises nothing; one that collapses pages, and then lingers
    interval: 1m
    input_series:
      - {series: 'hotstage_target_ratio{job="a", route="calm"}', values: 0.95x240}
      - {series: 'hotstage_good_requests_total{job="a", route="calm"}', values: 0+96x240}
      - {series: 'hotstage_bad_requests_total{job="a", route="calm"}', values: 0+4x240}
      - {series: 'hotstage_target_ratio{job="a", route="voice"}', values: 0.95x240}
      - {series: 'hotstage_good_requests_total{job="a", route="voice"}', values: 0+100x60 6050+50x29 7590+90x149}
      - {series: 'hotstage_bad_requests_total{job="a", route="voice"}', values: 0x60 50+50x29 1510+10x149}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 62m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 85m
        exp_samples:
          - {labels: 'ALERTS{alertname="HotstageFastBurn", alertstate="firing", job="a", route="voice", severity="page"}', value: 1}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 200m
        exp_samples:
          - {labels: 'ALERTS{alertname="HotstageSlowBurn", alertstate="firing", job="a", route="voice", severity="ticket"}', value: 1}

  - name: a knee that halves is noticed, and one that wobbles is not
    interval: 1m
    input_series:
      - {series: 'hotstage_pool_knee{job="a", role="decode"}', values: 40x180 20x60}
      - {series: 'hotstage_pool_knee{job="a", role="prefill"}', values: 40x180 34x60}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 190m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 235m
        exp_samples:
          - {labels: 'ALERTS{alertname="HotstageKneeMoved", alertstate="firing", job="a", role="decode", severity="ticket"}', value: 1}

  - name: transfers that fall back, and a pool that stays empty
    interval: 1m
    input_series:
      - {series: 'hotstage_kv_fallbacks_total{job="a"}', values: 0x10 5+5x20}
      - {series: 'hotstage_pool_workers{job="a", role="decode"}', values: 1x10 0x20}
      - {series: 'hotstage_pool_workers{job="a", role="prefill"}', values: 1x15 0x2 1x12}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 10m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 18m
        exp_samples:
          - {labels: 'ALERTS{alertname="HotstageTransportFellBack", alertstate="firing", job="a", severity="ticket"}', value: 1}
          - {labels: 'ALERTS{alertname="HotstagePoolEmpty", alertstate="firing", job="a", role="decode", severity="page"}', value: 1}
