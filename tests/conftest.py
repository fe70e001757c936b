import os
import tempfile
from pathlib import Path

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Tests share compiled kernels with each other and with their subprocesses, but do not use the user's cache.
os.environ["XDG_CACHE_HOME"] = str(Path(tempfile.gettempdir(), f"partrain-tests-{os.getuid()}"))
# Tests run in parallel, so BLAS threads in the float64 reference would only compete for cores.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
