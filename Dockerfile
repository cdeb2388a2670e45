# One image for the scheduler, the webhook, the agent, and the init container of a remote GPU's pod.
FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY shim shim
COPY src src
# Two files under src are links into the chart.
COPY deploy/chart deploy/chart
RUN python -m venv /opt/aliquot && /opt/aliquot/bin/pip install --no-cache-dir -c constraints.txt '.[agent,webhook]'

FROM python:3.11-slim
COPY --from=build /opt/aliquot /opt/aliquot
ENV PATH=/opt/aliquot/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["aliquot"]
