services:
  sample-server-handover:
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
    - ./server:/source:ro
    - sample-server-kit:/kit
    - sample-server-restarts:/restarts
    - ./server/state:/state
    pull_policy: never
  sample-server:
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
    - server
    - --kit
    - /kit
    - --state
    - /state
    - --study
    - /study/study.toml
    user: ${WARDFED_USER:-10001:10001}
    restart: ${WARDFED_RESTART:-unless-stopped}
    tmpfs:
    - /tmp
    volumes:
    - sample-server-kit:/kit:ro
    - sample-server-restarts:/restarts
    - ./server/state:/state
    - ./server/study:/study:ro
    environment:
      https_proxy: ${WARDFED_PROXY:-}
      no_proxy: 127.0.0.1
      WARDFED_LOG_FORMAT: ${WARDFED_LOG_FORMAT:-text}
      WARDFED_KEEPALIVE: ${WARDFED_KEEPALIVE:-20}
      WARDFED_STAY: ${WARDFED_STAY:-0}
      WARDFED_METRICS: ${WARDFED_METRICS:-}
    ports:
    - 9400:9400
    healthcheck:
      test:
      - CMD
      - wardfed
      - status
      - --kit
      - /kit
      - --connect
      - 127.0.0.1:9400
    depends_on:
      sample-server-handover:
        condition: service_completed_successfully
    pull_policy: never
    networks:
    - sample-server
  sample-north-handover:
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
    - ./north:/source:ro
    - sample-north-kit:/kit
    - sample-north-restarts:/restarts
    - ./north/state:/state
    pull_policy: never
  sample-north:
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
    - --connect
    - sample-server:9400
    user: ${WARDFED_USER:-10001:10001}
    restart: ${WARDFED_RESTART:-unless-stopped}
    tmpfs:
    - /tmp
    volumes:
    - sample-north-kit:/kit:ro
    - sample-north-restarts:/restarts
    - ./north/state:/state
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
      sample-north-handover:
        condition: service_completed_successfully
    pull_policy: never
    networks:
    - sample-north
    - sample-server
volumes:
  sample-server-kit: {}
  sample-server-restarts: {}
  sample-north-kit: {}
  sample-north-restarts: {}
networks:
  sample-server: {}
  sample-north: {}
