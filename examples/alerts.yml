# Alert rules for the output of `cachekit stats --prometheus`. The thresholds are only a start.
groups:
  - name: cachekit
    rules:
      - alert: CachekitServedAWrongEntry
        expr: increase(cachekit_audit_findings_total[1h]) > 0
        annotations:
          summary: The audit has withdrawn an entry. See `cachekit runs`.
      - alert: CachekitHasFaults
        expr: increase(cachekit_faults_total[1h]) > 0
        annotations:
          summary: Jobs have met faults of the cache. Run `cachekit doctor` and `cachekit verify`.
      - alert: CachekitFleetStartsSlowly
        expr: >-
          increase(cachekit_start_up_seconds_sum[1h])
          / increase(cachekit_start_up_seconds_count[1h]) > 60
        annotations:
          summary: Start-ups take over a minute on average. See `cachekit explain --since 1h`.
      - alert: CachekitStoreIsSlow
        expr: histogram_quantile(0.9, rate(cachekit_lookup_seconds_bucket[1h])) > 0.25
        annotations:
          summary: One lookup in ten waits over 250 ms for the store.
