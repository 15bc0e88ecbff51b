# Rules for the Prometheus Adapter, which serves these metrics to the chart's autoscaler.
# In the adapter's own chart, the list goes under `rules.custom`.
rules:
  - name: {as: ringserve_streams_usage}
    seriesQuery: ringserve:streams_open{namespace!="",pod!=""}
    resources: &pods
      overrides: {namespace: {resource: namespace}, pod: {resource: pod}}
    metricsQuery: >-
      max by (<<.GroupBy>>) (
        <<.Series>>{<<.LabelMatchers>>}
        / clamp_min(ringserve:streams_capacity{<<.LabelMatchers>>}, 1)
      )

  - name: {as: ringserve_kv_cache_usage}
    seriesQuery: vllm:kv_cache_usage_perc{job="ringserve",namespace!="",pod!=""}
    resources: *pods
    metricsQuery: &mean max by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[2m]))

  - name: {as: ringserve_requests_waiting}
    seriesQuery: vllm:num_requests_waiting{job="ringserve",namespace!="",pod!=""}
    resources: *pods
    metricsQuery: *mean

  - name: {as: ringserve_stream_queued_tokens}
    seriesQuery: ringserve:stream_queued_tokens{namespace!="",pod!=""}
    resources: *pods
    metricsQuery: *mean
