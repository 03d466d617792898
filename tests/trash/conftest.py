from tests.cleanup.scenarios import no_worker  # noqa: F401
