# For a cluster whose external metrics API is prometheus-adapter's. Give that prometheus-adapter/rules.yaml.
autoscaling: {mode: adapter}
monitoring: {serviceMonitor: true}
