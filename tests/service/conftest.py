import pytest
import structlog.testing

from tests.stacks import (  # noqa: F401
    STACKS,
    Deployment,
    LocalCaller,
    case,
    postgres,
    redis_server,
    s3,
    stack,
    stack_settings,
)


@pytest.fixture(scope="package", params=STACKS)
def deployment(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    settings = stack_settings(request, folder)
    if request.param == "many machines":
        settings |= request.getfixturevalue("s3").settings
    with Deployment(folder, **settings) as running:
        yield running


@pytest.fixture(autouse=True)
def quiet_logs():
    """Left unconfigured, structlog takes seconds to draw a traceback."""
    with structlog.testing.capture_logs():
        yield


@pytest.fixture
def api(deployment):
    return deployment.caller()


@pytest.fixture
def local(stack):  # noqa: F811
    """The API in this process, with no keys. No worker runs, so jobs stay queued."""
    with LocalCaller(stack) as caller:
        yield caller
