# Values for the prometheus-adapter chart, not for this one. The one rule serves every release's signals.
rules:
  external:
    - seriesQuery: '{__name__=~"kvbaton_demand_.+",namespace!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
      # Every replica of the scaler reports the whole release.
      metricsQuery: max by (release) (<<.Series>>{<<.LabelMatchers>>})
