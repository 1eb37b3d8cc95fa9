# Alert rules for profd's metrics. Add this file to `rule_files` in prometheus.yml.
groups:
  - name: profd
    rules:
      - alert: JobHung
        expr: profd_active_findings{check="hang"} > 0
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.job_id }} hangs on {{ $labels.instance }}"
          description: "`profctl status` on that host names the line."

      - alert: JobDied
        expr: profd_active_findings{check="crash"} > 0
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.job_id }} died on {{ $labels.instance }}"
          description: "`profctl advise job:{{ $labels.job_id }}` on that host gives the first cause."

      - alert: JobSlow
        expr: profd_active_findings{check!~"hang|crash|data_loss"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_id }} has the finding {{ $labels.check }} on {{ $labels.instance }}"

      # This one needs no watcher. Only jobs that have taken steps count, so an idle server does not.
      - alert: JobMakesNoProgress
        expr: profd_since_progress_seconds > 900 and profd_steps_total
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_id }} has finished nothing for 15 minutes on {{ $labels.instance }}"

      - alert: ProfdLosesEvents
        expr: increase(profd_lost_events_total[10m]) > 0
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "profd on {{ $labels.instance }} loses events to {{ $labels.cause }}"

      - alert: ProfdNotRecording
        expr: profd_recording == 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "profd on {{ $labels.instance }} is not recording; `profctl start` starts it"
