"""Fetches the servers' executables into the user's cache."""

import sys

from .downloads import (
    CONDA_PACKAGES,
    ensure_conda_executable,
)
from .process import (
    ServerError,
)

if __name__ == "__main__":
    try:
        for executable_name in CONDA_PACKAGES:
            ensure_conda_executable(executable_name)
    except ServerError as error:
        sys.exit(str(error))
