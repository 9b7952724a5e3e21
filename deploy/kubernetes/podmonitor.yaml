# For the Prometheus Operator. Add the labels that your Prometheus's podMonitorSelector asks for.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: unstall
spec:
  selector:
    matchLabels:
      unstall: sidecar
  podMetricsEndpoints:
    - port: unstall-admin
      path: /metrics
      interval: 15s
      relabelings:
        # The alert rules find the sidecars by this job name.
        - {action: replace, targetLabel: job, replacement: unstall}
