from tests.stacks import case, postgres, redis_server, stack  # noqa: F401
