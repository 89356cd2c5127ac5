# Prometheus alert rules for daemons started with --metrics and scraped as job "leased".
groups:
  - name: leased
    rules:
      - alert: LeasedLongWait
        expr: leased_longest_wait_seconds > 900
        labels: {severity: warning}
        annotations:
          summary: A test on {{ $labels.instance }} has waited over 15 minutes. See `leasectl status`.
      - alert: LeasedOverdueLease
        expr: leased_card_overdue_ratio > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A lease on card {{ $labels.card }} is held far longer than usual. `leasectl cancel` ends it.
      - alert: LeasedCardLost
        expr: leased_card_state{state="lost"} == 1
        labels: {severity: critical}
        annotations:
          summary: Card {{ $labels.card }} of {{ $labels.instance }} is lost. See `leasectl doctor`.
      - alert: LeasedCardSick
        expr: leased_card_state{state="sick"} == 1
        labels: {severity: critical}
        annotations:
          summary: >-
            Card {{ $labels.card }} of {{ $labels.instance }} needs recovery, or refuses contexts, and is out of service.
            Reset it with `nvidia-smi -r`, or reboot. `leasectl status` has the details.
      - alert: LeasedDriverStale
        expr: leased_card_state{state="silent"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The driver of {{ $labels.instance }} does not answer, so nothing is granted.
      - alert: LeasedCannotSave
        expr: leased_database_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The daemon on {{ $labels.instance }} cannot write its state. Is the disk full?
      - alert: LeasedDown
        expr: up{job="leased"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The daemon on {{ $labels.instance }} is down, so GPU jobs there fail.
