apiVersion: 1
providers:
  - name: hopfeed
    type: file
    options:
      path: /etc/grafana/dashboards
