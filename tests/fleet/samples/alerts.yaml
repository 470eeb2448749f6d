# Cases for `promtool test rules`.
rule_files: [../../../deploy/prometheus-alerts.yaml]
tests:
  - name: a healthy fleet that two routers report, with a refused request and a failed probe now and then
    interval: 1m
    input_series:
      - { series: 'up{job="trunkline", instance="a"}', values: 1+0x40 }
      - { series: 'up{job="trunkline", instance="b"}', values: 1+0x10 0+0x30 }
      - { series: 'trunkline:members{model_name="m", role="worker", instance="a"}', values: 2+0x40 }
      - { series: 'trunkline:members{model_name="m", role="tokenizer", instance="a"}', values: 0+0x40 }
      - { series: 'trunkline:member_states{role="worker", state="standby"}', values: 1+0x40 }
      - { series: 'sglang:http_responses_total{method="POST", status_code="200"}', values: 0+600x40 }
      - { series: 'sglang:http_responses_total{method="POST", status_code="503", instance="a"}', values: 0+4x40 }
      - { series: 'sglang:http_responses_total{method="POST", status_code="503", instance="b"}', values: 0+4x40 }
      - { series: 'sglang:http_responses_total{method="GET", status_code="503"}', values: 0+60x40 }
      - { series: 'sglang:num_running_reqs{model_name="m"}', values: 8+0x40 }
      - { series: 'sglang:num_queue_reqs{model_name="m"}', values: 0+0x40 }
      - { series: 'trunkline:output_tokens_total{model_name="m"}', values: 0+900x40 }
      - { series: 'trunkline:failovers_total{model_name="m"}', values: 0+0x2 32+0x38 }
    promql_expr_test:
      - { expr: 'count_over_time(ALERTS{alertstate="firing"}[40m])', eval_time: 40m, exp_samples: [] }
  - name: everything goes wrong
    interval: 1m
    input_series:
      - { series: 'up{job="trunkline"}', values: 0+0x40 }
      - { series: 'trunkline:members{model_name="gone", role="worker"}', values: 2+0x5 stale }
      - { series: 'trunkline:member_states{role="worker", state="mismatched"}', values: 1+0x40 }
      - { series: 'sglang:http_responses_total{method="POST", status_code="200"}', values: 0+600x40 }
      - { series: 'sglang:http_responses_total{method="POST", status_code="503"}', values: 0+60x40 }
      - { series: 'sglang:num_running_reqs{model_name="m"}', values: 0+0x40 }
      - { series: 'sglang:num_queue_reqs{model_name="m"}', values: 5+0x40 }
      - { series: 'trunkline:output_tokens_total{model_name="m"}', values: 7+0x40 }
      - { series: 'trunkline:overloads_total{model_name="m"}', values: 0+9x40 }
      - { series: 'trunkline:failovers_total{model_name="m"}', values: 0+1x40 }
      - { series: 'sglang:num_requests_total{model_name="m"}', values: 0+60x40 }
      - { series: 'sglang:num_retracted_requests_total{model_name="m"}', values: 0+30x40 }
      - { series: 'sglang:time_to_first_token_seconds_bucket{model_name="m", le="10.0"}', values: 0+10x40 }
      - { series: 'sglang:time_to_first_token_seconds_bucket{model_name="m", le="40.0"}', values: 0+60x40 }
      - { series: 'sglang:time_to_first_token_seconds_bucket{model_name="m", le="+Inf"}', values: 0+60x40 }
    promql_expr_test:
      - { expr: 'count(ALERTS{alertstate="firing"})', eval_time: 40m, exp_samples: [{ labels: "{}", value: 9 }] }
