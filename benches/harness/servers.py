"""Temporary servers on loopback: MariaDB, MySQL 8.4, and the mocks of an API and of DynamoDB."""

import getpass
import http.client
import json
import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from .measure import Command, Process, Sample, run_timed

MARIADB_SETTINGS = ["--innodb-buffer-pool-size=4G", "--innodb-log-file-size=1G", "--max-allowed-packet=64M"]
CREATE_USER = """CREATE USER IF NOT EXISTS bench@'127.0.0.1' IDENTIFIED BY 'bench';
GRANT ALL ON *.* TO bench@'127.0.0.1';
"""


@dataclass(frozen=True)
class Server:
    port: int
    client_program: str

    @property
    def connection_options(self) -> list[str]:
        return ["--host=127.0.0.1", f"--port={self.port}", "--user=bench", "--password=bench"]

    @property
    def client_command(self) -> list[str]:
        return [self.client_program, "--no-defaults", *self.connection_options, "--skip-column-names", "--local-infile"]

    def build_url(self, database: str) -> str:
        return f"mysql://bench:bench@127.0.0.1:{self.port}/{database}"

    def execute_sql(self, statements: str) -> str:
        return run_timed([*self.client_command, "-e", statements])[1]

    def time_sql(self, statements: str) -> Sample:
        return Sample(run_timed([*self.client_command, "-e", statements])[0].seconds)

    def is_ready(self) -> bool:
        return subprocess.run([*self.client_command, "-e", "SELECT 1"], capture_output=True).returncode == 0


def start_mariadb(directory: Path) -> AbstractContextManager[Server]:
    return start_server(directory, ["mariadb-install-db", "--skip-test-db"], ["mariadbd", *MARIADB_SETTINGS], "mariadb")


def get_mysql84_program(name: str) -> str:
    return f"{os.environ['ROWFERRY_MYSQL84']}/bin/{name}"


def start_mysql84(directory: Path) -> AbstractContextManager[Server]:
    """MySQL with its default settings: a binary log, a small buffer pool and no LOAD DATA LOCAL."""
    mysqld = get_mysql84_program("mysqld")
    return start_server(
        directory, [mysqld, "--initialize-insecure"], [mysqld, "--mysqlx=OFF"], get_mysql84_program("mysql")
    )


@contextmanager
def start_server(
    directory: Path, install_command: Command, server_command: Command, client_program: str
) -> Iterator[Server]:
    common_options = ["--no-defaults", f"--datadir={directory}/data", f"--user={getpass.getuser()}"]
    init_file = directory / "init.sql"
    if not init_file.exists():
        directory.mkdir(parents=True, exist_ok=True)
        run_timed([install_command[0], *common_options, *install_command[1:]])
        init_file.write_text(CREATE_USER)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(listener.getsockname()[1], client_program)
    network_options = ["--bind-address=127.0.0.1", f"--port={server.port}", "--socket=socket", "--skip-name-resolve"]
    program, *server_options = server_command
    with Process([program, *common_options, *server_options, *network_options, f"--init-file={init_file}"]) as process:
        process.wait_until(server.is_ready, poll_interval=0.2)
        try:
            yield server
        finally:
            process.child.terminate()
            process.child.wait()


@dataclass(frozen=True)
class ApiStats:
    """The field names are the JSON members of the demo API's `/stats`."""

    requests: int
    refused: int
    stored: int
    doubles: int | None
    checksum: int


@dataclass(frozen=True)
class MockServer:
    url: str
    connection: http.client.HTTPConnection

    def fetch_counters(self) -> dict[str, int]:
        self.connection.request("GET", "/stats")
        return dict(json.load(self.connection.getresponse()))

    def fetch_api_stats(self) -> ApiStats:
        return ApiStats(**self.fetch_counters())


def start_demo_api(*options: str) -> AbstractContextManager[MockServer]:
    return start_mock_server("demo-api", *options)


@contextmanager
def start_mock_server(*command: str | int) -> Iterator[MockServer]:
    with Process(command) as process:
        process.wait_until(lambda: bool(process.read_stdout()), poll_interval=0.01)
        url = process.read_stdout()
        yield MockServer(url, http.client.HTTPConnection(url.removeprefix("http://")))
