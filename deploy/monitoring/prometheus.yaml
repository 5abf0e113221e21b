global:
  scrape_interval: 5s

scrape_configs:
  - job_name: hopfeed
    # By service and not by the shared name, so that a dead replica shows as down.
    static_configs:
      - targets: ["sampler-1:9815", "sampler-2:9815"]
