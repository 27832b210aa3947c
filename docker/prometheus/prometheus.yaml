global:
  scrape_interval: 2s # also in grafana/provisioning/datasources/prometheus.yaml
  evaluation_interval: 5s

rule_files:
  - alerts.yaml

# Docker's DNS resolves a service's name to all of its containers, so --scale needs no reload.
scrape_configs:
  - job_name: trainer
    sample_limit: 5000 # a job that invents a new metric name at each step must not flood the database
    # A rank listens on 9400 + its local rank. Ports beyond the last rank show as down, which is harmless.
    dns_sd_configs:
      - { names: [ranks], type: A, refresh_interval: 5s, port: 9400 }
      - { names: [ranks], type: A, refresh_interval: 5s, port: 9401 }
      - { names: [ranks], type: A, refresh_interval: 5s, port: 9402 }
      - { names: [ranks], type: A, refresh_interval: 5s, port: 9403 }
      - { names: [ranks], type: A, refresh_interval: 5s, port: 9404 }
      - { names: [ranks], type: A, refresh_interval: 5s, port: 9405 }
      - { names: [ranks], type: A, refresh_interval: 5s, port: 9406 }
      - { names: [ranks], type: A, refresh_interval: 5s, port: 9407 }

  - job_name: loader
    dns_sd_configs:
      - { names: [loader], type: A, refresh_interval: 5s, port: 9500 }
