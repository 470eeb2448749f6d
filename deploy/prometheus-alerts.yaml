# Alert rules, for `rule_files` in prometheus.yml. Scrape the routers as the job "trunkline".
# Every router reports the whole fleet, so `max by` comes before each sum. Fit the thresholds of latency to your service.
groups:
  - name: trunkline
    rules:
      - alert: TrunklineNoRouter
        expr: absent(up{job="trunkline"} == 1)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No router answers /metrics.
      - alert: TrunklineModelDown
        # A model's series end soon after its last worker does. One that was retired stops alerting after an hour.
        expr: |
          max by (model_name, role) (max_over_time(trunkline:members{role!="router"}[1h])) > 0
          unless max by (model_name, role) (trunkline:members) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model_name }} has no {{ $labels.role }} that takes work."
      - alert: TrunklineServerErrors
        expr: |
          sum(max by (router_id, endpoint, status_code) (rate(sglang:http_responses_total{method="POST", status_code=~"5.."}[5m])))
          / sum(max by (router_id, endpoint, status_code) (rate(sglang:http_responses_total{method="POST"}[5m]))) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail with a 5xx status. The routers' logs give the cause."
      - alert: TrunklineStalled
        expr: |
          sum by (model_name) (max by (model_name, worker_id, dp_rank) (sglang:num_running_reqs + sglang:num_queue_reqs)) > 0
          unless sum by (model_name) (rate(trunkline:output_tokens_total[2m])) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model_name }} has requests but makes no tokens. It may have been left paused."
      - alert: TrunklineQueueFull
        expr: sum by (model_name) (max by (model_name, router_id) (rate(trunkline:overloads_total[2m]))) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model_name }} refuses requests because its queue is full. Add workers."
      - alert: TrunklineSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (model_name, le) (
            max by (model_name, router_id, le) (rate(sglang:time_to_first_token_seconds_bucket[5m])))) > 10
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One request in 20 to {{ $labels.model_name }} waits {{ $value | humanizeDuration }} for its first token."
      - alert: TrunklineMemberGetsNoTraffic
        expr: max by (role, state) (trunkline:member_states{state=~"mismatched|stale|unreachable|waiting"}) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "A {{ $labels.role }} is {{ $labels.state }}. /fleet gives the reason."
      - alert: TrunklineRepeatedFailovers
        expr: sum by (model_name) (max by (model_name, router_id) (rate(trunkline:failovers_total[10m]))) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Requests to {{ $labels.model_name }} keep losing their workers or detokenizers."
      - alert: TrunklinePreemptions
        expr: |
          sum by (model_name) (max by (model_name, worker_id, dp_rank) (rate(sglang:num_retracted_requests_total[5m])))
          / sum by (model_name) (max by (model_name, router_id) (rate(sglang:num_requests_total[5m]))) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The KV cache of {{ $labels.model_name }} is too small for its load, so sequences are computed again."
