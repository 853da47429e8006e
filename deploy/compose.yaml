# A fleet in containers on one host, on its CPUs. compose.gpu.yaml adds the GPU. See docs/deployment.md.
name: baton

x-environment: &environment
  BATON_MODEL: ${BATON_MODEL:?set it to a Hugging Face name}
  BATON_SECRET: ${BATON_SECRET:?set it to the output of openssl rand -hex 32}
  BATON_REDIS: redis://redis:6379
  # A worker then advertises the address by which it reaches Redis, so every replica has its own.
  BATON_HOST: 0.0.0.0
  BATON_PORT: 8000
  HF_TOKEN:

x-member: &member
  restart: unless-stopped
  depends_on: [redis]
  volumes: [cache:/cache]
  stop_grace_period: 125s # longer than --drain-seconds
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/ready')"]
    interval: 10s
    start_period: 1h # the first start downloads the model

x-worker: &worker
  <<: *member
  build: {context: .., dockerfile: deploy/Dockerfile, target: worker}
  shm_size: 1gb
  environment:
    <<: *environment
    BATON_DEVICE_SHARERS: ${BATON_DEVICE_SHARERS:-2}

services:
  redis:
    image: redis:7.2-alpine
    command: [redis-server, --save, "", --protected-mode, "no"] # its port is not published
    restart: unless-stopped

  router:
    <<: *member
    build: {context: .., dockerfile: deploy/Dockerfile, target: router}
    command: [router]
    ports: ["${BATON_PUBLISH:-127.0.0.1:8000}:8000"]
    depends_on: [context, generation] # so that it stops first, and drains while it still has workers
    environment:
      <<: *environment
      BATON_API_KEY: ${BATON_API_KEY:?set it to the key that clients will send}
      BATON_ADMIN_KEY:
      BATON_METRICS_KEY:

  context:
    <<: *worker
    command: [worker, --role, context]

  generation:
    <<: *worker
    command: [worker, --role, generation]

volumes:
  cache:
