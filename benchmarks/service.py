"""Measure `Service` on loopback, with the simulator and each replica in a process, and a real PostgreSQL server.

python -m benchmarks.service {chaos,handover,live,parked,soak,requests} [SIZE]
"""

import collections
import contextlib
import json
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import anyio
import psycopg

from session_router import Client
from session_router.service._replica.sweep import compute_marker
from tests.postgres import Postgres

from .service_processes import WorkerProcess
from .service_requests import measure_requests

# Seconds until each attach has repeated its history listing and the router has started to probe silent streams.
STEADY_STATE_DELAY = 30


class Cluster(contextlib.ExitStack):
    """A PostgreSQL server, a simulator process and any number of replica processes, all stopped on exit."""

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.postgres = stack.enter_context(Postgres())
            self.handler_log = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "handlers.log"
            self.simulator = WorkerProcess()
            stack.callback(self.simulator.kill)
            self.api_url = self.simulator.call("get_url")
            self._replica_ids = {}
            self.push(stack.pop_all())
        return self

    def start_replica(self, reads_per_minute=None, **service_options):
        query = "SELECT id FROM session_router_replicas"
        previous_ids = self.execute_sql(query) if self._replica_ids else []  # the first replica creates the table
        replica = WorkerProcess(
            self.api_url, self.postgres.get_url(), str(self.handler_log), reads_per_minute, service_options
        )
        self.callback(replica.kill)
        replica.call("get_health")  # returns once the service has started
        (self._replica_ids[replica],) = set(self.execute_sql(query)) - set(previous_ids)
        return replica

    def execute_sql(self, query, *parameters):
        """Return the first column of each result row."""
        with psycopg.connect(self.postgres.get_url()) as connection:
            return [row[0] for row in connection.execute(query, parameters)]

    def count_sessions(self, state):
        return self.execute_sql("SELECT count(*) FROM session_router_sessions WHERE state = %s", state)[0]

    def count_streams(self):
        return self.simulator.call("count_traffic")["streams"]

    def measure_handover(self, replica, signal_number, timeout=120):
        """Signal `replica` and trigger a call in each of its sessions.

        Return the seconds until all of those sessions have a new owner, and until all of the calls have an answer.
        """
        replica_id = self._replica_ids[replica]
        session_ids = self.execute_sql("SELECT id FROM session_router_sessions WHERE owner = %s", replica_id)
        start_time = time.monotonic()
        replica.popen.send_signal(signal_number)
        time.sleep(0.2)  # so that the signalled replica does not answer the calls
        self.simulator.call("trigger_calls", session_ids)
        query = "SELECT 1 FROM session_router_sessions WHERE state = 'live' AND coalesce(owner, %s) = %s LIMIT 1"
        with psycopg.connect(self.postgres.get_url(), autocommit=True) as connection:
            wait_until(lambda: not connection.execute(query, [replica_id] * 2).fetchone(), timeout)
        moved_seconds = time.monotonic() - start_time
        wait_until(lambda: not self.simulator.call("count_unanswered_calls"), timeout)
        answered_seconds = time.monotonic() - start_time
        return {
            "sessions": len(session_ids),
            "moved_s": round(moved_seconds, 1),
            "answered_s": round(answered_seconds, 1),
        }


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition.__qualname__} was still false after timeout={timeout} s")
        time.sleep(0.05)


def wait_until_balanced(replicas, session_count, timeout=120):
    """Wait until `replicas` route `session_count` sessions, in about equal shares."""

    def is_balanced():
        routed_counts = [replica.call("get_health")["routed"] for replica in replicas]
        return sum(routed_counts) == session_count and max(routed_counts) <= 1.1 * session_count / len(replicas) + 4

    wait_until(is_balanced, timeout)


def run_chaos_test(session_count=1000, mean_call_interval=30, lease=10):
    """Put three replicas through a rolling restart, a SIGKILL, a SIGSTOP longer than `lease` and a database outage."""
    with Cluster() as cluster:
        results = {"restarts": []}
        replicas = [cluster.start_replica(lease=lease) for _ in range(3)]
        session_ids = cluster.simulator.call("create_looping_sessions", session_count, mean_call_interval, True)
        replicas[0].call("add_sessions", session_ids, "Go")
        wait_until_balanced(replicas, session_count)

        def replace_oldest_replica():
            replicas.pop(0).popen.wait(60)
            replicas.append(cluster.start_replica(lease=lease))
            wait_until_balanced(replicas, session_count)

        def has_rejoined():
            health = replicas[0].call("get_health")
            return health["replicas"] == 3 and health["ok"]

        for _ in range(3):
            results["restarts"].append(cluster.measure_handover(replicas[0], signal.SIGTERM))
            replace_oldest_replica()
        results["kill"] = cluster.measure_handover(replicas[0], signal.SIGKILL)
        replace_oldest_replica()
        results["stop"] = cluster.measure_handover(replicas[0], signal.SIGSTOP)
        replicas[0].popen.send_signal(signal.SIGCONT)
        wait_until(has_rejoined)
        wait_until_balanced(replicas, session_count)

        cluster.postgres.stop()
        time.sleep(1.2 * lease)
        results["streams_without_a_database"] = cluster.count_streams()
        cluster.postgres.start()
        start_time = time.monotonic()
        wait_until_balanced(replicas, session_count)
        results["routed_after_the_database_s"] = round(time.monotonic() - start_time, 1)

        cluster.simulator.call("finish_sessions")
        results["outcomes"] = collections.Counter(replicas[1].call("wait_for_outcomes", session_ids))
        results |= cluster.simulator.call("audit_calls")
        line_counts = collections.Counter(cluster.handler_log.read_text().splitlines())
        for kind in ("charge", "seen", "finished"):
            counts = [count for line, count in line_counts.items() if line.startswith(kind)]
            results[kind] = {"distinct": len(counts), "repeated": sum(counts) - len(counts)}
        return results


def measure_shutdown(session_count=1000, reads_per_minute=None):
    """Shut down one of three replicas, while the other replicas' sessions are running but emit no events."""
    with Cluster() as cluster:
        replicas = [cluster.start_replica(reads_per_minute) for _ in range(3)]
        replicas[0].call("add_sessions", cluster.simulator.call("create_looping_sessions", session_count), "Go")
        wait_until(lambda: sum(replica.call("get_health")["routed"] for replica in replicas) == session_count, 600)
        time.sleep(STEADY_STATE_DELAY)
        return cluster.measure_handover(replicas[0], signal.SIGTERM, 600)


def measure_live_sessions(session_count=5000):
    """Measure memory per running session, and confirmation latency with 1 session and with `session_count`."""
    with Cluster() as cluster:
        simulator = cluster.simulator
        replica = cluster.start_replica()
        first_ids = simulator.call("create_looping_sessions", 1)
        replica.call("add_sessions", first_ids, "Go")
        wait_until_balanced([replica], 1)
        baseline_latency = simulator.call("measure_latency", first_ids * 100)
        baseline_rss_kb = replica.call("measure_usage")["rss_kb"]

        other_ids = simulator.call("create_looping_sessions", session_count - 1)
        replica.call("add_sessions", other_ids, "Go")
        wait_until_balanced([replica], session_count, 400)
        time.sleep(STEADY_STATE_DELAY)
        start_time = time.monotonic()
        traffic = simulator.call("count_traffic")
        loaded_latency = simulator.call("measure_latency", random.choices(other_ids, k=300))
        request_count = simulator.call("count_traffic")["requests"] - traffic["requests"]
        request_rate = request_count / (time.monotonic() - start_time)
        return {
            "streams": traffic["streams"],
            "kb_each": round((replica.call("measure_usage")["rss_kb"] - baseline_rss_kb) / (session_count - 1), 1),
            "alone_ms": baseline_latency,
            "crowded_ms": loaded_latency,
            "requests_per_s": round(request_rate),
        }


def measure_parked_sessions(session_count=50_000):
    """Measure resource usage with `session_count` parked sessions, and the time until the sweep wakes one.

    The service parks 500 sessions. The others are inserted directly into its table, which saves several minutes.
    """

    async def call_api(method, *arguments):
        async with Client("simulated", base_url=cluster.api_url, trust_env=False, reads_per_minute=None) as client:
            return await method(client, *arguments)

    with Cluster() as cluster:
        replica = cluster.start_replica(sweep_every=30)
        session_ids = cluster.simulator.call("create_short_sessions", session_count)
        replica.call("add_sessions", session_ids[:500], "Go")
        wait_until(lambda: not cluster.count_sessions("live"))
        baseline_usage = replica.call("measure_usage")
        (service_name,) = cluster.execute_sql("SELECT DISTINCT service FROM session_router_sessions")
        markers = {session["id"]: compute_marker(session) for session in anyio.run(call_api, Client.list_sessions)}
        cluster.execute_sql(
            "INSERT INTO session_router_sessions (service, id, marker, state, noticed, served) "
            "SELECT %s, unnest(%s::text[]), unnest(%s::text[]), 'parked', 1, 1 ON CONFLICT DO NOTHING RETURNING 1",
            service_name,
            list(markers),
            list(markers.values()),
        )
        time.sleep(45)  # longer than sweep_every
        results = {
            "parked": cluster.count_sessions("parked"),
            "streams": cluster.count_streams(),
            "with_500": baseline_usage,
            "with_all": replica.call("measure_usage"),
        }
        message = {"type": "user.message", "content": [{"type": "text", "text": "Go"}]}
        anyio.run(call_api, Client.send_events, session_ids[500], [message])
        start_time = time.monotonic()
        wait_until(lambda: f"finished {session_ids[500]}" in cluster.handler_log.read_text())
        return results | {"found_by_the_sweep_s": round(time.monotonic() - start_time)}


def run_soak_test(duration_seconds=300):
    """Run five new sessions per second, removing half and parking half, and sample resource usage every 30 s."""
    with Cluster() as cluster:
        replica = cluster.start_replica()
        samples = {}
        start_time = time.monotonic()
        for second in range(1, duration_seconds + 1):
            replica.call("start_turns", cluster.simulator.call("create_short_sessions", 5))
            time.sleep(max(start_time + second - time.monotonic(), 0))
            if second % 30 == 0:
                samples[second] = replica.call("measure_usage")
        wait_until(lambda: not cluster.count_sessions("live"))
        return samples | {"quiet": replica.call("measure_usage"), "audit": cluster.simulator.call("audit_calls")}


BENCHMARKS = {
    "chaos": run_chaos_test,
    "handover": measure_shutdown,
    "live": measure_live_sessions,
    "parked": measure_parked_sessions,
    "soak": run_soak_test,
    "requests": measure_requests,
}

if __name__ == "__main__":
    if not sys.argv[1:] or sys.argv[1] not in BENCHMARKS:
        sys.exit(__doc__)
    for name, value in BENCHMARKS[sys.argv[1]](*map(int, sys.argv[2:])).items():
        print(f"{name}: {json.dumps(value)}")
