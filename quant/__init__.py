"""The quantization engine. It knows nothing of HTTP, Celery or the database."""

__version__ = "0.2.0"
