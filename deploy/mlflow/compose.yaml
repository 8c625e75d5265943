# An MLflow tracking server on PostgreSQL. Copy env.example to .env, set the password, and run
#   docker compose up --detach
# MLflow asks for no login, so it listens on loopback until .env says otherwise. See docs/guides/containers.md.
name: ambilm-mlflow

services:
  database:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: &password ${POSTGRES_PASSWORD:?copy env.example to .env and choose a password}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, since the server that first creates the database listens only on a socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mlflow]
      interval: 5s
      retries: 24

  server:
    build: .
    restart: unless-stopped
    depends_on:
      database: {condition: service_healthy}
    command:
      - mlflow
      - server
      - --host=0.0.0.0  # inside the container; `ports` decides who can reach it
      - --port=5000
      - --backend-store-uri=postgresql+psycopg2://mlflow@database/mlflow
      - --artifacts-destination=/artifacts
      - --allowed-hosts=localhost:*,127.0.0.1:*${MLFLOW_HOST_NAME:+,${MLFLOW_HOST_NAME}:*}
      - --cors-allowed-origins=http://${MLFLOW_HOST_NAME:-localhost}:${MLFLOW_PORT:-5000}  # or its UI gets 403
    environment:
      PGPASSWORD: *password  # not in the URI, where it would need escaping and show in `ps`
      MLFLOW_DISABLE_TELEMETRY: "true"
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"  # background workers for features that ambilm does not use
    ports:
      - ${MLFLOW_ADDRESS:-127.0.0.1}:${MLFLOW_PORT:-5000}:5000
    volumes:
      - artifacts:/artifacts

volumes:
  artifacts:
  database:
