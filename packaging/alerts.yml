# Prometheus rules for slipway. They expect the job to be called slipway, and the default save_every of a minute.
groups:
  - name: slipway
    rules:
      - alert: SlipwayDown
        expr: up{job="slipway"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer, so its guests are not being saved"
      - alert: SlipwayWritesUnsaved
        expr: slipway_oldest_unsaved_write_seconds > 300
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Losing {{ $labels.instance }} would lose {{ $value | humanizeDuration }} of writes"
      - alert: SlipwayDisksStalled
        expr: slipway_stalled_disks > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Guests' writes on {{ $labels.instance }} are waiting: {{ $labels.reason }}"
      - alert: SlipwayUnhealthy
        expr: slipway_healthy == 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "The check {{ $labels.check }} fails on {{ $labels.instance }}: run slipway doctor there"
      - alert: SlipwayBucketErrors
        expr: sum without (operation) (rate(slipway_bucket_errors_total[10m])) / sum without (operation) (rate(slipway_bucket_requests_total[10m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests from {{ $labels.instance }} to the bucket fail"
      - alert: SlipwaySandboxesFail
        expr: increase(slipway_start_failures_total[15m]) + increase(slipway_machines_lost_total[15m]) > 3
        labels: { severity: warning }
        annotations:
          summary: "Sandboxes on {{ $labels.instance }} fail to start, or lose their machines"
      - alert: SlipwayLowOnMemory
        expr: slipway_memory_available_bytes < 2 * slipway_memory_reserve_bytes
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} will soon refuse starts"
      - alert: SlipwayLowOnSpace
        expr: predict_linear(slipway_home_free_bytes[1h], 4 * 3600) < 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "The home on {{ $labels.instance }} will be full within four hours"
      - alert: SlipwayCollectionFails
        expr: increase(slipway_collection_failures_total[30m]) > 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "Deleted data is not being erased from the bucket"
      - alert: SlipwayOldKernels
        expr: slipway_sandboxes_on_old_kernel > 0
        for: 7d
        labels: { severity: info }
        annotations:
          summary: "{{ $value }} sandboxes on {{ $labels.instance }} have not restarted since the kernel was updated"
