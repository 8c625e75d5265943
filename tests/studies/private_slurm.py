"""A real two-node SLURM cluster in a folder, with its own munge key and its own network namespace."""

import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter")
NODES = {"node1": "127.0.0.11", "node2": "127.0.0.12"}

_CONFIG = """\
ClusterName=private
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdLogFile={folder}/slurmd-%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
EnforcePartLimits=ALL
ReturnToService=2
KillWait=120
NodeName=node1 NodeAddr=127.0.0.11 Port=6821 CPUs=2
NodeName=node2 NodeAddr=127.0.0.12 Port=6822 CPUs=2
PartitionName=main Nodes=node1,node2 Default=YES MaxTime=60
"""


def obstacle() -> str | None:
    """Why no private cluster can start here, if none can."""
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        return f"{', '.join(missing)} not found: install slurmctld slurmd slurm-client munge iproute2"
    if (
        os.geteuid()
        or subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode
    ):
        return "a private SLURM cluster needs root, and the right to make namespaces"
    return None


def wait_until(condition: Callable[[], object], what: str, seconds: float = 400) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.3)


@dataclass(frozen=True)
class PrivateSlurm:
    holder: int
    """The process whose namespaces everything joins."""
    environment: dict[str, str]

    def inside(self, *command: object, cwd: Path = Path("/")) -> list[str]:
        return ["nsenter", f"--target={self.holder}", "--net", "--mount", f"--wdns={cwd}", *map(str, command)]

    def run(
        self, *command: object, cwd: Path = Path("/"), code: int | None = 0
    ) -> subprocess.CompletedProcess[str]:
        result = subprocess.run(
            self.inside(*command, cwd=cwd), env=self.environment, capture_output=True, text=True, timeout=400
        )
        assert code in (None, result.returncode), result.stdout + result.stderr
        return result

    @contextmanager
    def daemon(self, *command: object, log: Path) -> Iterator[subprocess.Popen[bytes]]:
        with log.open("wb") as file:
            process = subprocess.Popen(self.inside(*command), env=self.environment, stdout=file, stderr=file)
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
            process.kill()
            process.wait()

    def queue(self) -> dict[str, tuple[str, str]]:
        """The state and reason of every job that has not ended."""
        rows = map(str.split, self.run("squeue", "--noheader", "--format=%i %T %r").stdout.splitlines())
        return {row[0]: (row[1], row[2]) for row in rows}

    def drain(self, meanwhile: Callable[[], object] = lambda: None) -> None:
        """Wait for the queue to empty, sparing requeued jobs the two minutes that SLURM holds them for."""

        def empty() -> bool:
            meanwhile()
            jobs = self.queue()
            for id in (id for id, state in jobs.items() if state == ("PENDING", "BeginTime")):
                time.sleep(2)  # within a second of the requeue, the node takes the new start for the old one
                self.run("scontrol", "update", f"JobId={id}", "StartTime=now", code=None)
            return not jobs

        wait_until(empty, "the queue is empty")


@contextmanager
def private_slurm(folder: Path) -> Iterator[PrivateSlurm]:
    (folder / "state").mkdir()
    (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder))
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    hosts = {"localhost": "127.0.0.1", **NODES}
    (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in hosts.items()))
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith(("SLURM", "MLFLOW_TR"))
    }
    environment |= {"SLURM_CONF": str(folder / "slurm.conf"), "OMP_NUM_THREADS": "1"}

    with ExitStack() as stack:
        # It reads until its input closes, so the namespaces end with the tests however those end.
        command = ["unshare", "--net", "--mount", "sh", "-c", "echo ready; exec cat"]
        holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout and holder.stdout.readline() == b"ready\n"
        cluster = PrivateSlurm(holder.pid, environment)
        cluster.run("mount", "--bind", folder / "hosts", "/etc/hosts")
        cluster.run("ip", "link", "set", "lo", "up")
        for address in NODES.values():
            cluster.run("ip", "address", "add", f"{address}/8", "dev", "lo")

        def start(name: str, *command: object) -> None:
            stack.enter_context(cluster.daemon(*command, log=folder / f"{name}.out"))

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, "munged listens", 60)
        start("slurmctld", "slurmctld", "-D")
        for node in NODES:
            start(node, "unshare", "--uts", "sh", "-c", f"hostname {node}; exec slurmd -D -N {node}")
        wait_until(
            lambda: cluster.run("sinfo", "-h", "-o%D %t", code=None).stdout == "2 idle\n", "nodes idle", 60
        )
        try:
            yield cluster
        finally:
            if jobs := cluster.queue():
                cluster.run("scancel", "--signal=KILL", *jobs, code=None)
                wait_until(lambda: not cluster.queue(), "the jobs are gone", 60)
