# Start one service by its name, from this folder:
#   COLLABOPT_INVITE=... COLLABOPT_TOKEN=... docker compose up --detach join
#   PUBLIC_IP=203.0.113.7 docker compose up --detach bootstrap
name: collabopt

x-peer: &peer
  build:
    context: ..
    args:
      TORCH: ${TORCH:-cpu}
  image: collabopt:${TORCH:-cpu}
  init: true
  read_only: true
  tmpfs: [/tmp]
  volumes: ["home:/home/collabopt"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  ulimits:
    nofile: 10240

services:
  join:
    <<: *peer
    profiles: [join]
    command: [join]
    # Taken from your shell or from a .env file here, so that no token is on a command line.
    environment: [COLLABOPT_INVITE, COLLABOPT_TOKEN, COLLABOPT_HF_TOKEN]
    restart: on-failure:10
    # For the checkpoint that a trusted peer saves as it leaves.
    stop_grace_period: 2m
    # With TORCH=cu130, uncomment these two lines. Ranks on several GPUs talk through shared memory.
    # gpus: all
    # shm_size: 1g

  bootstrap:
    <<: *peer
    profiles: [bootstrap]
    command: [bootstrap, --announce-maddrs, "/ip4/${PUBLIC_IP:-PUBLIC_IP}/tcp/27182"]
    ports: ["27182:27182"]
    restart: unless-stopped

volumes:
  home:
