"""On the path of a GPU test's processes. The test itself asks them for their threads."""

import os
import runpy
import sys

_hangs = runpy.run_path(os.path.join(os.path.dirname(os.path.dirname(__file__)), "hangs.py"))
_hangs["report_streams_later"](float(os.environ["HANG_SECONDS"]), sys.stderr)
