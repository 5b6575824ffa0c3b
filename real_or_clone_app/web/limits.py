"""The server's resource limits."""

import os

MAX_UPLOAD_MB = 2_000  # Two hours of 48 kHz, 16-bit stereo fit.
MAX_HOURS = 3
MAX_SECONDS = 3600 * MAX_HOURS
# `?playback=1` puts a whole WAV file into one response, which is built in memory.
MAX_WAV_PLAYBACK_S = 600
MAX_REFERENCE_COUNT = 10
MAX_REFERENCE_S = 600

UPLOAD_TIMEOUT_S = 3600
UPLOAD_IDLE_TIMEOUT_S = 60

MAX_REQUESTS = 128  # Uploading, waiting or being scored.
MAX_TOTAL_UPLOAD_MB = 4 * MAX_UPLOAD_MB  # Their uploads together, in temporary files.
MAX_CONCURRENCY = max(2, os.process_cpu_count() or 1)

# The page keeps the results and the audio of a whole archive in the browser's memory.
MAX_ARCHIVE_MEMBERS = 20_000
MAX_ARCHIVE_RECORDINGS = 1_000
MAX_ARCHIVE_S = 2 * MAX_SECONDS
MAX_UNPACKED_MIB = 4_096
MAX_JSON_MB = 50  # The results or voices that the page sends back, for a table or for grouping.
