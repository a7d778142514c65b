from tests.support.ltx2_fixtures import *  # noqa: F403
