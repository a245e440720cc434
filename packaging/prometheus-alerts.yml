# Prometheus alert rules for saltern. They expect the scrape job to be named `saltern`.
# `critical` is worth waking someone for, `warning` can wait for the morning, and `info` is a to-do.
groups:
  - name: saltern
    rules:
      - alert: SalternDown
        expr: up{job="saltern"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The master {{ $labels.instance }} does not answer."
          remedy: systemctl status saltern
      - alert: SalternNoWorkers
        expr: saltern_workers == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No worker is serving on {{ $labels.instance }}."
          remedy: The log says why.
      - alert: SalternDiskFull
        expr: saltern_cache_full == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The disk of cachedir is full on {{ $labels.instance }}, so no job can start."
          remedy: Free some room, or lower keep_jobs_seconds and reload.
      - alert: SalternReturnsNotStored
        expr: saltern_returns_stored == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot store returns."
          remedy: saltern health
      - alert: SalternAuditLogNotWritten
        expr: saltern_audit_log_written == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write its audit log."
          remedy: saltern health
      - alert: SalternManyMembersFailed
        expr: >-
          saltern_members{status="failed"} > 10
          and saltern_members{status="failed"} > ignoring(status) 0.1 * sum without(status) (saltern_members)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} members have failed, which is over a tenth of the fleet."
          remedy: saltern members --status failed
      - alert: SalternRolloutFailed
        expr: max by (job) (saltern_rollouts_failed) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A rollout has failed, and may have left a service down."
          remedy: saltern rollout list
      - alert: SalternNoLeader
        expr: max by (job) (saltern_cluster_leader) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The cluster has no leader, so rollouts and leaves wait."
          remedy: saltern cluster members
      - alert: SalternEtcdAway
        expr: saltern_cluster_etcd_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach etcd."
          remedy: saltern status
      - alert: SalternMasterFailed
        expr: max by (job) (saltern_cluster_masters{status="failed"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A master has gone without a leave."
          remedy: saltern cluster members
      - alert: SalternMemberFailed
        expr: max by (job) (saltern_members{status="failed"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} members have gone without a leave."
          remedy: saltern members --status failed
      - alert: SalternReloadRejected
        expr: saltern_last_reload_successful == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The last reload on {{ $labels.instance }} was rejected, and a restart may fail too."
          remedy: saltern status
      - alert: SalternPillarsFailing
        expr: max by (job) (saltern_pillars_failing) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The pillars of {{ $value }} minions fail."
          remedy: saltern members
      - alert: SalternPillarsSlow
        expr: histogram_quantile(0.9, rate(saltern_pillar_duration_seconds_bucket[10m])) > 20
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Pillars take {{ $value | humanizeDuration }} on {{ $labels.instance }}, and minions give up after a minute."
          remedy: saltern pillar verify
      - alert: SalternGitFetchFailing
        expr: saltern_git_fetch_successful == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.remote }} cannot be fetched, so old files are served."
          remedy: saltern git update
      - alert: SalternGitStale
        expr: saltern_git_fetch_age_seconds > 6 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.remote }} was last fetched {{ $value | humanizeDuration }} ago."
          remedy: saltern git update
      - alert: SalternWorkersDying
        expr: increase(saltern_workers_lost_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "Workers keep dying on {{ $labels.instance }}."
          remedy: The log says why.
      - alert: SalternDropping
        expr: increase(saltern_dropped_total{kind!~"connection|abandoned"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has dropped something of the kind {{ $labels.kind }} at a limit."
          remedy: The log names the limit.
      - alert: SalternKeysPending
        expr: max by (job) (saltern_keys{state="pending"}) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $value }} keys wait to be accepted."
          remedy: saltern key list --finger
      - alert: SalternKeysDenied
        expr: max by (job) (saltern_keys{state="denied"}) > 0
        for: 5m
        labels: {severity: info}
        annotations:
          summary: "{{ $value }} keys were offered under the ids of other minions."
          remedy: saltern members
      - alert: SalternJobsFailed
        expr: max by (job) (increase(saltern_jobs_failed_total[1h])) > 0
        labels: {severity: info}
        annotations:
          summary: "Jobs have failed in the last hour."
          remedy: saltern jobs list --failed --since 1h
