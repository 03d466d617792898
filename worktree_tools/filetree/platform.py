"""The one platform switch of this package. Read it at call time, so that tests can replace it."""

import sys

IS_LINUX: bool = sys.platform == "linux"
