# The web page and HTTP API on the lite install, with the weights inside the image. See docs/web.md.
FROM python:3.14-slim

ENV HF_HOME=/opt/huggingface \
    PYTHONUNBUFFERED=1
WORKDIR /app
COPY . .
RUN pip install --no-cache-dir "./lite[web]"

# `default`, a Hub id, or a model directory in the build context.
ARG MODEL=default
ENV MODEL=${MODEL}
# The first check downloads the weights, and fails the build if the model does not run.
RUN real-or-clone check --model "$MODEL" real_or_clone/example.opus
ENV HF_HUB_OFFLINE=1

# Hugging Face Spaces run the container as this user id.
RUN useradd --uid 1000 --create-home app
USER 1000
EXPOSE 7860
HEALTHCHECK --start-period=30s CMD ["python", "-c", "import http.client, sys; connection = http.client.HTTPConnection('127.0.0.1', 7860, timeout=10); connection.request('GET', '/health'); sys.exit(connection.getresponse().status != 200)"]
CMD ["sh", "-c", "exec real-or-clone serve --model \"$MODEL\" --host 0.0.0.0 --port 7860"]
