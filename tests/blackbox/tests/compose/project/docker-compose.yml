# A visit counter. Nothing in it knows which runtime it is on.
services:
  redis:
    image: debian
    command: redis-server --dir /data --appendonly yes --appendfsync always --protected-mode no
    volumes: ["counts:/data"]
    healthcheck:
      test: ["CMD", "redis-cli", "ping"]
      interval: 2s
      retries: 60
  web:
    image: busybox
    command: httpd -f -p 80 -h /site
    init: true
    volumes: ["./site:/site:ro"]
    ports: ["127.0.0.1:8080:80"]
    depends_on:
      redis:
        condition: service_healthy
volumes:
  counts:
