# Prometheus rules. A fleet is one `job`. docs/deployment.md says how to scrape it.
groups:
  - name: baton
    rules:
      - alert: BatonNoRouter
        expr: group by (job) (present_over_time(baton_ready_workers[1h])) unless group by (job) (baton_ready_workers)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No router of {{ $labels.job }} answers.

      - alert: BatonNoWorker
        expr: sum by (job, instance) (baton_ready_workers) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Router {{ $labels.instance }} has no ready worker. Its log says why it leaves any out.

      - alert: BatonErrors
        expr: >-
          sum by (job) (rate(baton_http_replies_total{status=~"5.."}[5m]))
          / sum by (job) (rate(baton_http_replies_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} fails {{ $value | humanizePercentage }} of its requests. See the routers' logs."

      - alert: BatonMemberDown
        expr: up == 0 and on (job) present_over_time(baton_ready_workers[1h])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped. Check it, the scraper's key and the network policy."

      # A fleet that never has context workers serves unsplit on purpose.
      - alert: BatonRoleLost
        expr: >-
          max by (job, phase) (baton_ready_workers) == 0
          and max by (job, phase) (max_over_time(baton_ready_workers[1h])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has lost all of its {{ $labels.phase }} workers."

      - alert: BatonOverloaded
        expr: >-
          sum by (job) (rate(baton_http_replies_total{status="429"}[5m]))
          / sum by (job) (rate(baton_http_replies_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} refuses {{ $value | humanizePercentage }} of its requests. Add workers."

      - alert: BatonSlowFirstToken
        expr: histogram_quantile(0.95, sum by (job, le) (rate(baton_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in 20 waits {{ $value | humanizeDuration }} for a token. See the time in each stage.

      - alert: BatonCacheMisses
        expr: >-
          sum by (job) (rate(baton_cached_tokens_total[15m])) / sum by (job) (rate(baton_prompt_tokens_total[15m]))
          < sum by (job) (rate(baton_cached_tokens_total[1d])) / sum by (job) (rate(baton_prompt_tokens_total[1d])) / 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Cache hits in {{ $labels.job }} have halved. The request log shows where prompts stop matching.

      - alert: BatonPreemptions
        expr: rate(baton_worker_preemptions_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps running out of cache. Add workers, or lower --max-running."

      - alert: BatonFailovers
        expr: sum by (job) (rate(baton_failovers_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests in {{ $labels.job }} keep losing their workers. Look for crashes and network faults.

      - alert: BatonFailedPulls
        expr: rate(baton_worker_failed_pulls_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} recomputes blocks that it cannot pull. Check that it reaches its peers."

      - alert: BatonSignatureRefusals
        expr: increase(baton_worker_signature_refusals_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses envelopes ({{ $labels.reason }}). Check secrets, clocks and its log."

      - alert: BatonRenderMismatch
        expr: increase(baton_worker_render_mismatches_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} and a router render a chat differently. Run one version on both."
