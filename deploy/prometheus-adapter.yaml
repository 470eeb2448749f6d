# Values for the prometheus-adapter Helm chart, which give the autoscaler in kubernetes/worker.yaml its metrics.
# Every router reports every worker, so `max by` comes before the sum.
rules:
  external:
    - seriesQuery: sglang:num_queue_reqs{namespace!=""}
      resources: { overrides: { namespace: { resource: namespace } } }
      name: { as: trunkline_waiting_requests }
      metricsQuery: sum(max by (worker_id, dp_rank) (<<.Series>>{<<.LabelMatchers>>}))
    - seriesQuery: sglang:num_running_reqs{namespace!=""}
      resources: { overrides: { namespace: { resource: namespace } } }
      name: { as: trunkline_running_requests }
      metricsQuery: sum(max by (worker_id, dp_rank) (<<.Series>>{<<.LabelMatchers>>}))
