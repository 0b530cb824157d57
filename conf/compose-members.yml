# Three members on one machine, for a trial. docs/high-availability.rst says what to try.
#   export HOOFBEAT_ADMIN_PASSWORD=... HOOFBEAT_PEER_SECRET=$(openssl rand -hex 32)
#   docker build -f conf/Dockerfile -t hoofbeat .
#   docker compose -f conf/compose-members.yml up
#   docker compose -f conf/compose-members.yml exec mq1 hoofbeat nodes

name: hoofbeat-members

x-member: &member
  image: hoofbeat
  pull_policy: never
  environment:
    HOOFBEAT_PEERS: mq1,mq2,mq3
    HOOFBEAT_PEER_SECRET_FILE: /run/secrets/peer-secret
    HOOFBEAT_PAGE_STORE: /pages
    # Each Redis would otherwise take up to half of the one machine.
    HOOFBEAT_MAX_MEMORY: 512MiB
    HOOFBEAT_ADMIN_PASSWORD_FILE: /run/secrets/admin-password
    HOOFBEAT_LOGIN: admin
    HOOFBEAT_PASSCODE_FILE: /run/secrets/admin-password
  secrets: [admin-password, peer-secret]
  restart: unless-stopped
  # This allows for a switchover, and for shutdown_grace, which is 30 s.
  stop_grace_period: 60s

services:
  mq1:
    <<: *member
    ports: ["127.0.0.1:61613:61613", "127.0.0.1:8161:8161"]
    volumes: ["mq1:/data", "pages:/pages"]
  mq2:
    <<: *member
    ports: ["127.0.0.1:61623:61613", "127.0.0.1:8162:8161"]
    volumes: ["mq2:/data", "pages:/pages"]
  mq3:
    <<: *member
    ports: ["127.0.0.1:61633:61613", "127.0.0.1:8163:8161"]
    volumes: ["mq3:/data", "pages:/pages"]

secrets:
  admin-password:
    environment: HOOFBEAT_ADMIN_PASSWORD
  peer-secret:
    environment: HOOFBEAT_PEER_SECRET

volumes:
  mq1:
  mq2:
  mq3:
  pages:
