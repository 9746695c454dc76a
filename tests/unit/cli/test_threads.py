"""The threads that a command's libraries start."""

import os
import subprocess
import sys

SCRIPT = """
import contextlib, threadpoolctl
from streams.cli import main
with contextlib.suppress(SystemExit):
    main()
import numpy
print([pool["num_threads"] for pool in threadpoolctl.threadpool_info()])
"""


def test_a_command_gives_openblas_one_thread():
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, "--version"], env=environment, text=True)
    assert output.splitlines()[-1] == "[1]"
