# Every web replica shows the same counts, so these rules take max, never sum, over replicas.
groups:
  - name: spendbus
    rules:
      - alert: SpendbusRunsExhausted
        expr: max by (label) (increase(spendbus_cost_budget_event_total{level="exhausted"}[15m])) > 0
        labels: {severity: info}
        annotations:
          summary: "Runs labelled {{ $labels.label }} have used up their budget."
      - alert: SpendbusRunsAborted
        expr: max by (scope, reason) (increase(spendbus_aborts_total{reason!="operator"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Agents were stopped: {{ $labels.reason }}."
      - alert: SpendbusSharedBudgetNearlySpent
        expr: max by (budget) (spendbus_shared_budget_fill_ratio) >= 0.9 < 1
        labels: {severity: warning}
        annotations:
          summary: "The budget {{ $labels.budget }} is at least 90% spent."
      - alert: SpendbusSharedBudgetExhausted
        expr: max by (budget) (spendbus_shared_budget_fill_ratio) >= 1
        labels: {severity: critical}
        annotations:
          summary: "The budget {{ $labels.budget }} is spent."
      - alert: SpendbusUnpricedUsage
        expr: max(increase(spendbus_unpriced_runs_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A model has no price, so no budget counts it. Add it to SPENDBUS_PRICES."
      - alert: SpendbusEventsSetAside
        expr: max(increase(spendbus_set_aside_events_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A runner sends invalid events. See event_set_aside in the ledger's log."
      - alert: SpendbusConsumerBehind
        expr: max by (service) (spendbus_consumer_lag{service!="webhooks"}) > 1000
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.service }} service is behind, so decisions are late."
      - alert: SpendbusWebhooksUndelivered
        expr: max(spendbus_consumer_lag{service="webhooks"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Webhooks are waiting. See webhook_failed in the web service's log."
      - alert: SpendbusDecisionsSlow
        expr: histogram_quantile(0.99, max by (le) (rate(spendbus_usage_to_decision_seconds_bucket[5m]))) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Decisions take over a second after the usage that calls for them."
      - alert: SpendbusDown
        expr: max(spendbus_bus_up) == 0 or absent(spendbus_bus_up)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No web replica answers and reaches the bus."
