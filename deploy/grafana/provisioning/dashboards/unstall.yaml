apiVersion: 1
providers:
  - name: unstall
    type: file
    options:
      path: /etc/grafana/dashboards
