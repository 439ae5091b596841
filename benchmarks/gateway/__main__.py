"""Prints the tables of docs/contributing/gateway.md: all of them, or those that are named."""

import asyncio
import resource
import sys
import tempfile
from pathlib import Path

from benchmarks.gateway.overhead import first_token, many_streams
from benchmarks.gateway.prefixes import shared_prefixes

TABLES = {"first-token": first_token, "streams": many_streams, "prefixes": shared_prefixes}

if unknown := set(sys.argv[1:]) - TABLES.keys():
    sys.exit(f"There is no table {', '.join(unknown)}. Choose from: {', '.join(TABLES)}")
_, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
for name in sys.argv[1:] or TABLES:
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(TABLES[name](Path(directory)))
    print(flush=True)
