# docker build -f deploy/Dockerfile -t wardfed --target base .
# docker build -f deploy/Dockerfile -t wardfed-torch --target torch .
FROM python:3.11-slim AS packages
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
COPY requirements/image.txt /source/requirements/
RUN pip install --no-deps -r /source/requirements/image.txt
ENV HOME=/tmp PYTHONUNBUFFERED=1
WORKDIR /tmp
ENTRYPOINT ["wardfed"]

FROM packages AS base
COPY . /source
RUN pip install --no-deps --no-build-isolation /source
USER 10001:10001

# PyTorch goes in before the source, so that a new wardfed does not fetch its gigabytes again.
FROM packages AS torch
COPY requirements/torch.txt /source/requirements/
RUN pip install -c /source/requirements/image.txt -r /source/requirements/torch.txt
COPY . /source
RUN pip install --no-deps --no-build-isolation /source
USER 10001:10001

# The last stage is the default, and Docker's classic builder builds every stage before it, so
# Compose names `base` as its target.
FROM base
