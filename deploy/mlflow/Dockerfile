FROM python:3.11-slim
RUN pip install --no-cache-dir mlflow==3.18.2 psycopg2-binary==2.9.13 \
    && useradd --create-home --uid 10001 mlflow \
    && install --directory --owner mlflow /artifacts
USER mlflow
WORKDIR /home/mlflow
