# One broker, with its private Redis on a volume.
#   export HOOFBEAT_ADMIN_PASSWORD=...
#   docker compose -f conf/compose.yml up

name: hoofbeat

services:
  hoofbeat:
    build:
      context: ..
      dockerfile: conf/Dockerfile
    environment:
      HOOFBEAT_ADMIN_PASSWORD_FILE: /run/secrets/admin-password
      # These are for commands such as: docker compose exec hoofbeat hoofbeat queues
      HOOFBEAT_LOGIN: admin
      HOOFBEAT_PASSCODE_FILE: /run/secrets/admin-password
    secrets:
      - admin-password
    ports:
      - 127.0.0.1:61613:61613
      - 127.0.0.1:8161:8161
    volumes:
      - data:/data
    restart: unless-stopped
    # This allows for shutdown_grace, which is 30 s.
    stop_grace_period: 60s

secrets:
  admin-password:
    environment: HOOFBEAT_ADMIN_PASSWORD

volumes:
  data:
