"""The quantization engine. It knows nothing of HTTP, Celery or the database."""
