# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
tests:
  - name: SpendbusRunsExhausted
    interval: 1m
    input_series:
      - series: 'spendbus_cost_budget_event_total{label="ci",level="exhausted",instance="a"}'
        values: 0x20 1x20
      - series: 'spendbus_cost_budget_event_total{label="ci",level="exhausted",instance="b"}'
        values: 0x20 1x20
    alert_rule_test:
      - {alertname: SpendbusRunsExhausted, eval_time: 19m, exp_alerts: []}
      - alertname: SpendbusRunsExhausted
        eval_time: 33m
        exp_alerts:
          - exp_labels: {label: ci, severity: info}
            exp_annotations:
              summary: "Runs labelled ci have used up their budget."
  - name: SpendbusRunsAborted
    interval: 1m
    input_series:
      - series: 'spendbus_aborts_total{scope="run",reason="budget_exceeded",instance="a"}'
        values: 0x20 1x20
      - series: 'spendbus_aborts_total{scope="run",reason="budget_exceeded",instance="b"}'
        values: 0x20 1x20
    alert_rule_test:
      - {alertname: SpendbusRunsAborted, eval_time: 19m, exp_alerts: []}
      - alertname: SpendbusRunsAborted
        eval_time: 33m
        exp_alerts:
          - exp_labels: {scope: run, reason: budget_exceeded, severity: warning}
            exp_annotations:
              summary: "Agents were stopped: budget_exceeded."
  - name: SpendbusSharedBudgetNearlySpent
    interval: 1m
    input_series:
      - series: 'spendbus_shared_budget_fill_ratio{budget="org",instance="a"}'
        values: 0.5x20 0.95x20
      - series: 'spendbus_shared_budget_fill_ratio{budget="org",instance="b"}'
        values: 0.5x20 0.95x20
    alert_rule_test:
      - {alertname: SpendbusSharedBudgetNearlySpent, eval_time: 19m, exp_alerts: []}
      - alertname: SpendbusSharedBudgetNearlySpent
        eval_time: 33m
        exp_alerts:
          - exp_labels: {budget: org, severity: warning}
            exp_annotations:
              summary: "The budget org is at least 90% spent."
  - name: SpendbusSharedBudgetExhausted
    interval: 1m
    input_series:
      - series: 'spendbus_shared_budget_fill_ratio{budget="org",instance="a"}'
        values: 0.95x20 1x20
      - series: 'spendbus_shared_budget_fill_ratio{budget="org",instance="b"}'
        values: 0.95x20 1x20
    alert_rule_test:
      - {alertname: SpendbusSharedBudgetExhausted, eval_time: 19m, exp_alerts: []}
      - alertname: SpendbusSharedBudgetExhausted
        eval_time: 33m
        exp_alerts:
          - exp_labels: {budget: org, severity: critical}
            exp_annotations:
              summary: "The budget org is spent."
  - name: SpendbusUnpricedUsage
    interval: 1m
    input_series:
      - series: 'spendbus_unpriced_runs_total{instance="a"}'
        values: 0x20 1x20
      - series: 'spendbus_unpriced_runs_total{instance="b"}'
        values: 0x20 1x20
    alert_rule_test:
      - {alertname: SpendbusUnpricedUsage, eval_time: 19m, exp_alerts: []}
      - alertname: SpendbusUnpricedUsage
        eval_time: 33m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "A model has no price, so no budget counts it. Add it to SPENDBUS_PRICES."
  - name: SpendbusEventsSetAside
    interval: 1m
    input_series:
      - series: 'spendbus_set_aside_events_total{instance="a"}'
        values: 3x20 4x20
      - series: 'spendbus_set_aside_events_total{instance="b"}'
        values: 3x20 4x20
    alert_rule_test:
      - {alertname: SpendbusEventsSetAside, eval_time: 19m, exp_alerts: []}
      - alertname: SpendbusEventsSetAside
        eval_time: 33m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "A runner sends invalid events. See event_set_aside in the ledger's log."
  - name: SpendbusConsumerBehind
    interval: 1m
    input_series:
      - series: 'spendbus_consumer_lag{service="policy",instance="a"}'
        values: 5x20 5000x20
      - series: 'spendbus_consumer_lag{service="policy",instance="b"}'
        values: 5x20 5000x20
    alert_rule_test:
      - {alertname: SpendbusConsumerBehind, eval_time: 19m, exp_alerts: []}
      - alertname: SpendbusConsumerBehind
        eval_time: 33m
        exp_alerts:
          - exp_labels: {service: policy, severity: critical}
            exp_annotations:
              summary: "The policy service is behind, so decisions are late."
  - name: SpendbusWebhooksUndelivered
    interval: 1m
    input_series:
      - series: 'spendbus_consumer_lag{service="webhooks",instance="a"}'
        values: 0x20 2x20
      - series: 'spendbus_consumer_lag{service="webhooks",instance="b"}'
        values: 0x20 2x20
    alert_rule_test:
      - {alertname: SpendbusWebhooksUndelivered, eval_time: 19m, exp_alerts: []}
      - alertname: SpendbusWebhooksUndelivered
        eval_time: 33m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Webhooks are waiting. See webhook_failed in the web service's log."
  - name: SpendbusDecisionsSlow
    interval: 1m
    input_series:
      - series: 'spendbus_usage_to_decision_seconds_bucket{le="0.1"}'
        values: 0+10x20 200x20
      - series: 'spendbus_usage_to_decision_seconds_bucket{le="5.0"}'
        values: 0+10x41
      - series: 'spendbus_usage_to_decision_seconds_bucket{le="+Inf"}'
        values: 0+10x41
    alert_rule_test:
      - {alertname: SpendbusDecisionsSlow, eval_time: 19m, exp_alerts: []}
      - alertname: SpendbusDecisionsSlow
        eval_time: 33m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Decisions take over a second after the usage that calls for them."
  - name: SpendbusDown
    interval: 1m
    input_series:
      - series: 'spendbus_bus_up{instance="a"}'
        values: 1x20 0x20
      - series: 'spendbus_bus_up{instance="b"}'
        values: 1x20 0x20
    alert_rule_test:
      - {alertname: SpendbusDown, eval_time: 19m, exp_alerts: []}
      - alertname: SpendbusDown
        eval_time: 33m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No web replica answers and reaches the bus."
