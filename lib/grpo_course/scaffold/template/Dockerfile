FROM python:3.15-slim
WORKDIR /app
RUN pip install --no-cache-dir "openenv>=0.10,<0.11"
COPY . .
USER 1000
EXPOSE 8000
# Inside a container it must listen on every interface. It has no authentication of its own.
CMD ["uvicorn", "server.app:app", "--host", "0.0.0.0", "--port", "8000", "--ws-ping-timeout", "300"]
