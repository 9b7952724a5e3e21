# An agent beside its sidecar, with Prometheus and Grafana. See docs/deployment.md.
name: unstall

services:
  unstall:
    build: ..
    image: unstall:local
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    mem_limit: 768m
    # Longer than --drain-timeout, which Docker's 10 s is not.
    stop_grace_period: 35s
    environment:
      # On the network, not a shared loopback: a container that joins another's network loses it when that one restarts.
      - UNSTALL_LISTEN=0.0.0.0:8877
      - UNSTALL_TOKEN=${UNSTALL_TOKEN:?set it first, for example to the output of openssl rand -hex 16}
      # Passed on from your shell, if they are set there.
      - UNSTALL_NOTIFY_URL
      - UNSTALL_NOTIFY_SECRET
      - UNSTALL_ADMIN_TOKEN
      - UNSTALL_GUARD_HOST
    ports: ["127.0.0.1:8878:8878"]
    volumes: ["home:/var/lib/unstall"]

  agent:
    # Put your agent's image and command here. This one asks for a list of models once a minute, with no key.
    image: curlimages/curl
    entrypoint: [sh, -c, "while :; do curl -sS https://api.openai.com/v1/models; sleep 60; done"]
    init: true
    depends_on:
      unstall: {condition: service_healthy}
    environment:
      HTTPS_PROXY: &proxy http://unstall:${UNSTALL_TOKEN}@unstall:8877
      https_proxy: *proxy
      HTTP_PROXY: *proxy
      http_proxy: *proxy
      # The proxy refuses loopback and link-local addresses to other containers.
      NO_PROXY: &direct localhost,127.0.0.1,::1,169.254.169.254
      no_proxy: *direct
      NODE_USE_ENV_PROXY: "1"
      SSL_CERT_FILE: &bundle /etc/unstall/bundle.pem
      REQUESTS_CA_BUNDLE: *bundle
      AWS_CA_BUNDLE: *bundle
      NODE_EXTRA_CA_CERTS: *bundle
      CODEX_CA_CERTIFICATE: *bundle
      CURL_CA_BUNDLE: *bundle
      GIT_SSL_CAINFO: *bundle
      DENO_CERT: *bundle
    volumes:
      # Only the public folder: file modes do not keep the key from an agent that runs as root. Needs Docker 26.
      - type: volume
        source: home
        target: /etc/unstall
        read_only: true
        volume: {subpath: trust, nocopy: true}

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      # Anyone who reaches the port may look, and there is no administrator with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/unstall.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/unstall.json:ro

volumes:
  home:
  prometheus:
