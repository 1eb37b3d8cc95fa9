# For `promtool test rules`.
rule_files: [../../examples/prometheus-alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'profd_active_findings{instance="a", job_id="1", check="hang"}', values: "1x20"}
      - {series: 'profd_active_findings{instance="a", job_id="2", check="crash"}', values: "1x20"}
      - {series: 'profd_active_findings{instance="a", job_id="3", check="slowdown"}', values: "1x20"}
      - {series: 'profd_since_progress_seconds{instance="a", job_id="1"}', values: "0+60x20"}
      - {series: 'profd_steps_total{instance="a", job_id="1"}', values: "7x20"}
      - {series: 'profd_since_progress_seconds{instance="a", job_id="idle server"}', values: "0+60x20"}
      - {series: 'profd_lost_events_total{instance="a", cause="ring_full"}', values: "0+5x20"}
      - {series: 'profd_recording{instance="a"}', values: "1x20"}
    promql_expr_test:
      - expr: count by (alertname, job_id) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="JobHung", job_id="1"}', value: 1}
          - {labels: '{alertname="JobDied", job_id="2"}', value: 1}
          - {labels: '{alertname="JobSlow", job_id="3"}', value: 1}
          - {labels: '{alertname="JobMakesNoProgress", job_id="1"}', value: 1}
          - {labels: '{alertname="ProfdLosesEvents"}', value: 1}
