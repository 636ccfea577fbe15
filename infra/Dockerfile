# From the repository's root: docker build -f infra/Dockerfile -t spendbus .
FROM python:3.11.14-slim-trixie AS build
ENV UV_PROJECT_ENVIRONMENT=/opt/spendbus UV_PYTHON_DOWNLOADS=never UV_LINK_MODE=copy
RUN pip install --no-cache-dir uv==0.14.0
WORKDIR /src
COPY pyproject.toml uv.lock README.md ./
COPY events events
COPY services services
RUN uv sync --locked --no-dev --no-editable

FROM python:3.11.14-slim-trixie
RUN useradd --uid 10001 --user-group --create-home spendbus
COPY --from=build /opt/spendbus /opt/spendbus
# A container with a bus of its own would escape the shared budgets, and its outbox ends with it.
ENV PATH=/opt/spendbus/bin:$PATH SPENDBUS_NO_EMBEDDED=1 SPENDBUS_FLUSH_S=600
USER 10001:10001
WORKDIR /home/spendbus
ENTRYPOINT ["spendbus"]
CMD ["--help"]
