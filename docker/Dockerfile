# Build from the repository's root:
#   GPU  docker build -f docker/Dockerfile -t ambilm .
#   CPU  docker build -f docker/Dockerfile -t ambilm:cpu --build-arg BASE=debian:bookworm-slim \
#            --build-arg PIP_EXTRA_INDEX_URL="$INDEX_OF_PYTORCH_CPU_WHEELS" .
# BASE is any Debian or Ubuntu whose python3 is 3.11 or newer. No CUDA toolkit is needed: torch's wheels bring
# CUDA's libraries, and Triton its own assembler. The default asks the container runtime for the host's driver.
ARG BASE=nvidia/cuda:13.0.0-base-ubuntu24.04
FROM ${BASE}

# torch.compile and Triton build code at run time, with gcc, g++ and Python's headers. Without libibverbs and its
# providers NCCL cannot use InfiniBand or RoCE, and falls back to TCP without a word.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ gcc ibverbs-providers libibverbs1 python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && useradd --create-home --uid 10001 ambilm
ENV PATH=/opt/venv/bin:$PATH

ARG EXTRAS=s3,zeroshot
ARG PIP_CERT PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_INDEX_URL

# Dependencies first, from a package without code, so that a change of code rebuilds only the last layers.
WORKDIR /opt/source
COPY constraints.txt setup.cfg ./
RUN mkdir ambilm && echo '__version__ = "0"' > ambilm/__init__.py && touch LICENSE pyproject.toml README.md \
    && pip install --no-cache-dir --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}" \
    && rm -rf ambilm build ./*.egg-info
COPY . .
RUN pip install --no-cache-dir --no-deps --force-reinstall . && rm -rf build ./*.egg-info

# Cluster runtimes mount the user's home, whose packages must not shadow these.
ENV PYTHONNOUSERSITE=1 MLFLOW_DISABLE_TELEMETRY=true
# For a user whom the image does not know, as under `docker run --user`. torch names its compile cache in /tmp
# after the user, and takes LNAME where LOGNAME and USER are unset. Triton's is in the home folder, which is then /.
ENV LNAME=ambilm
RUN install --directory --mode 1777 /.cache /.triton
USER 10001
WORKDIR /home/ambilm
CMD ["ambilm", "--help"]
