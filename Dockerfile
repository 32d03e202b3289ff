# BASE is the agent's environment: any Linux image that has Python 3.9 or later, or can install it with apt or apk.
# If its Python is not 3.15, the build downloads a separate one for mast-ci, which is not added to PATH.
ARG BASE=python:3.15-slim
FROM ${BASE}

# An optional mirror for that download.
ARG UV_PYTHON_INSTALL_MIRROR

USER root
COPY . /usr/src/mast-ci
RUN sh /usr/src/mast-ci/action/image/install.sh /usr/src/mast-ci
ENV MAST_CI_CONTAINER=1

# No entry point, since GitLab and others start a shell in the image.
ENTRYPOINT []
CMD ["mast-ci", "--help"]
