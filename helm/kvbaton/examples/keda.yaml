# For a cluster whose external metrics API is KEDA's.
autoscaling:
  mode: keda
  prometheusUrl: http://prometheus-operated.monitoring:9090
monitoring: {serviceMonitor: true}
