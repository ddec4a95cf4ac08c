name: wardfed-sample-north
services:
  node-handover:
    image: ${WARDFED_IMAGE:-wardfed}
    read_only: true
    cap_drop:
    - ALL
    security_opt:
    - no-new-privileges:true
    entrypoint:
    - python
    - -m
    - wardfed_deploy.handover
    - ${WARDFED_USER:-10001:10001}
    user: 0:0
    cap_add:
    - CHOWN
    - DAC_OVERRIDE
    network_mode: none
    volumes:
    - .:/source:ro
    - node-kit:/kit
    - node-restarts:/restarts
    - ./state:/state
    pull_policy: never
  node:
    image: ${WARDFED_IMAGE:-wardfed}
    read_only: true
    cap_drop:
    - ALL
    security_opt:
    - no-new-privileges:true
    entrypoint:
    - /restarts/env
    - python
    - -Pm
    - wardfed_deploy.cli.in_container
    command:
    - local-server
    - --kit
    - /kit
    - --state
    - /state
    user: ${WARDFED_USER:-10001:10001}
    restart: ${WARDFED_RESTART:-unless-stopped}
    tmpfs:
    - /tmp
    volumes:
    - node-kit:/kit:ro
    - node-restarts:/restarts
    - ./state:/state
    environment:
      https_proxy: ${WARDFED_PROXY:-}
      no_proxy: 127.0.0.1
      WARDFED_LOG_FORMAT: ${WARDFED_LOG_FORMAT:-text}
      WARDFED_KEEPALIVE: ${WARDFED_KEEPALIVE:-20}
      WARDFED_STAY: ${WARDFED_STAY:-0}
      WARDFED_METRICS: ${WARDFED_METRICS:-}
    ports:
    - 9401:9401
    healthcheck:
      test:
      - CMD
      - wardfed
      - status
      - --kit
      - /kit
      - --connect
      - 127.0.0.1:9401
    depends_on:
      node-handover:
        condition: service_completed_successfully
    pull_policy: never
volumes:
  node-kit: {}
  node-restarts: {}
