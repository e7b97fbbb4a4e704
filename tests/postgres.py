"""A real PostgreSQL server for tests, from the system's binaries. Import both fixtures into a conftest."""

import itertools
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

PASSWORD = "correct-horse"


def _skip_or_fail(reason):
    (pytest.fail if os.environ.get("SESSION_ROUTER_REQUIRE_POSTGRES") == "1" else pytest.skip)(reason)


def _find_binary_directory():
    debian_directories = sorted(
        Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: float(path.parent.name), reverse=True
    )
    initdb = shutil.which("initdb", path=os.pathsep.join(map(str, [*os.get_exec_path(), *debian_directories])))
    if initdb is None:
        _skip_or_fail("PostgreSQL's initdb is neither on PATH nor in /usr/lib/postgresql. Install postgresql.")
    return Path(initdb).resolve().parent


class Postgres:
    """A loopback server in a temporary directory, which runs for the duration of a `with` block."""

    def __init__(self):
        self._binary_directory = _find_binary_directory()
        try:
            import psycopg
        except ImportError:
            _skip_or_fail("psycopg is missing. Install session-router[postgres].")
        self._connect = psycopg.connect
        self._database_names = (f"test_{number}" for number in itertools.count())
        self._account = {}
        if os.geteuid() == 0:  # the server refuses to run as root
            account = pwd.getpwnam("nobody")
            self._account = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}

    def __enter__(self):
        self._directory = Path(tempfile.mkdtemp(prefix="postgres-"))  # other users cannot access pytest's tmp_path
        try:
            (self._directory / "password").write_text(PASSWORD)
            for path in (self._directory, self._directory / "password") if self._account else ():
                os.chown(path, self._account["user"], self._account["group"])
            self._run_program(
                "initdb", "--no-sync", "--locale=C", "-EUTF8", "-Utester", "-Apassword", "--pwfile=password"
            )
            with socket.create_server(("127.0.0.1", 0)) as probe:
                self.port = probe.getsockname()[1]
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        self.stop()
        shutil.rmtree(self._directory)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k '' -c fsync=off -c shared_buffers=16MB"
        self._run_program("pg_ctl", "start", "--wait", "--log=log", "-o", options)

    def stop(self):
        """Stop immediately, as in a crash."""
        if (self._directory / "data/postmaster.pid").exists():
            self._run_program("pg_ctl", "stop", "--wait", "--mode=immediate")

    def get_url(self, database="postgres", *, user="tester", password=PASSWORD):
        return f"postgresql://{user}:{password}@127.0.0.1:{self.port}/{database}"

    def create_database(self):
        """Create an empty database and return its URL."""
        name = next(self._database_names)
        with self._connect(self.get_url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.get_url(name)

    def _run_program(self, program, *arguments):
        command = [self._binary_directory / program, "--pgdata=data", *arguments]
        process = subprocess.run(command, cwd=self._directory, capture_output=True, text=True, **self._account)
        log = self._directory / "log"
        assert process.returncode == 0, process.stderr + (log.read_text() if log.exists() else "")


@pytest.fixture(scope="session")
def postgres():
    """One server for all tests. A test that stops its server must create its own `Postgres()`."""
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """The URL of an empty database."""
    return postgres.create_database()
