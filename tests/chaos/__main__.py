"""`python -m tests.chaos FIRST COUNT` runs COUNT seeds, starting at FIRST.

Seeds below 10,000 run the basic trial. Later ones add late events, long histories and services. Those from
1,000,000 defer calls, and those from 2,000,000 attach to a finished session that another client may just have used.
Those from 3,000,000 add closed calls, changed input and typed output.
"""

import sys
import time
from concurrent.futures import ProcessPoolExecutor

from .worker import try_seed

if __name__ == "__main__":
    first_seed, seed_count = map(int, sys.argv[1:])
    start_time = time.monotonic()
    total_request_count = 0
    failure_count = 0
    with ProcessPoolExecutor() as executor:
        for request_count, error in executor.map(try_seed, range(first_seed, first_seed + seed_count), chunksize=10):
            total_request_count += request_count
            if error:
                failure_count += 1
                print(error, flush=True)
    elapsed_seconds = time.monotonic() - start_time
    print(f"{seed_count} seeds, {total_request_count} requests, {failure_count} failed, {elapsed_seconds:.0f} s")
    sys.exit(bool(failure_count))
