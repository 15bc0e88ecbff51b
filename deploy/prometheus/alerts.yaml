# For a scrape job named ringserve. Set the latency thresholds from your own targets.
groups:
  - name: ringserve
    rules:
      - alert: RingserveDown
        expr: up{job="ringserve"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Its streams are lost if it has stopped."

      - alert: RingserveStalled
        expr: >-
          vllm:num_requests_running{job="ringserve"} > 0
          and rate(vllm:prompt_tokens_total{job="ringserve"}[2m]) == 0
          and rate(vllm:generation_tokens_total{job="ringserve"}[2m]) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has work and makes no tokens. Check /health and its log."

      - alert: RingserveAuditLogFailing
        expr: ringserve:audit_log_failing{job="ringserve"} > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write its audit log and refuses work. Free its disk."

      - alert: RingserveRestarting
        expr: changes(process_start_time_seconds{job="ringserve"}[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps restarting. Check its log and its memory limit."

      - alert: RingserveQueueing
        expr: vllm:num_requests_waiting{job="ringserve"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests have waited on {{ $labels.instance }} for 10 minutes. Add replicas."

      - alert: RingserveCacheFull
        expr: vllm:kv_cache_usage_perc{job="ringserve"} > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The pool of {{ $labels.instance }} is nearly full. Raise --kv-cache-memory-bytes."

      - alert: RingserveStreamsNearlyFull
        expr: >-
          ringserve:streams_open{job="ringserve"} / ringserve:streams_capacity{job="ringserve"} > 0.9
          and ringserve:streams_capacity{job="ringserve"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has room for few more streams. Add replicas or cache."

      - alert: RingserveRefusing
        expr: rate(ringserve:refused_total{job="ringserve", reason!="draining"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} turns work away ({{ $labels.reason }}). Raise that limit."

      - alert: RingserveFeedsBehind
        expr: min_over_time(ringserve:stream_queued_tokens{job="ringserve"}[10m]) > 10000
        labels: {severity: warning}
        annotations:
          summary: "Feeds on {{ $labels.instance }} arrive faster than the model reads them."

      - alert: RingservePreempting
        expr: rate(vllm:num_preemptions_total{job="ringserve"}[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} recomputes requests. Enlarge the pool or lower --max-num-seqs."

      - alert: RingserveSlowFirstToken
        expr: >-
          histogram_quantile(0.95, sum by (instance, le) (
            rate(vllm:time_to_first_token_seconds_bucket{job="ringserve"}[5m])
          )) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One first token in 20 takes over 5 s on {{ $labels.instance }}."

      - alert: RingserveSlowTokens
        expr: >-
          histogram_quantile(0.95, sum by (instance, le) (
            rate(vllm:inter_token_latency_seconds_bucket{job="ringserve"}[5m])
          )) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One token in 20 takes over 0.5 s on {{ $labels.instance }}."
