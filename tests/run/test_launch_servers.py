"""The scripts that start vLLM servers, with stand-ins for vLLM, torchrun and Slurm; and the flags that they give."""

import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import psutil
import pytest

from rlhf_trainer.errors import UsageError
from tests.run.test_launch import LAUNCH, kill_with_workers
from tests.support import plain
from tests.support.processes import free_port, wait_until

RECORD = """
import json, os, signal, socket, sys, time

def record(kind, **more):
    env = {name: value for name, value in os.environ.items() if name.startswith(("CUDA_", "VLLM_", "SERVER_"))}
    with open("records", "a") as file:
        file.write(json.dumps({"kind": kind, "pid": os.getpid(), "args": sys.argv[1:], "env": env, **more}) + "\\n")
"""
PYTHON_STAND_INS = {
    "python": """
record("plan")
if "BAD_CONFIG" in os.environ:
    sys.exit("error: no such key")
flags = ["--tensor-parallel-size", os.environ.get("SERVER_TP", 1), *os.environ.get("PLAN", "").split()]
print("my model", *flags, sep="\\n")
if sys.argv[2]:
    os.makedirs(sys.argv[2])
""",
    "vllm": """
host, port = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--host", "--port"))
worker = os.fork() or os.execvp("sleep", ["sleep", "60"])
record("server", port=int(port), worker=worker)
if os.environ.get("BROKEN_PORT") == port:
    sys.exit("torch.OutOfMemoryError: out of memory" + "\\n  a later traceback" * 50)
listener = socket.create_server((host, int(port)))
code = b"503"  # listening is not yet healthy
while True:
    with listener.accept()[0] as connection:
        if connection.recv(1000):
            connection.sendall(b"HTTP/1.1 %s -\\r\\n\\r\\n" % code)
            code = b"503" if "NEVER_HEALTHY" in os.environ else b"200"
""",
    "torchrun": """
def health():
    codes = []
    for url in sys.argv[-1].removeprefix("rollout.servers=[").removesuffix("]").split(","):
        with socket.create_connection(url.removeprefix("http://").split(":")) as connection:
            connection.sendall(b"GET /health HTTP/1.0\\r\\n\\r\\n")
            codes.append(int(connection.recv(1000).split()[1]))
    return codes

def save(*_):
    time.sleep(0.3)
    record("saved", health=health())
    sys.exit(7)

signal.signal(signal.SIGTERM, save)
with open("trainer.pid", "w") as file:
    file.write(str(os.getpid()))
record("trainer", health=health())
while "CODE" not in os.environ:
    time.sleep(1)
sys.exit(int(os.environ["CODE"]))
""",
}
SHELL_STAND_INS = {
    "scontrol": 'if [ "$1" = show ]; then printf "first\\nsecond\\n127.0.0.1\\n"; else echo "scontrol $*"; fi',
    "squeue": 'printf "12345.batch batch\\n12345.4 servers\\n12345.5 trainer\\n"',
    "scancel": 'echo "scancel $*"; kill -TERM "$(cat trainer.pid)"',
    "srun": """
        echo "srun $*"
        while [ "$1" != --nodelist ]; do shift; done
        export SLURMD_NODENAME="$2"; shift 2; exec "$@"
    """,
}
SLURM = {"SLURM_JOB_ID": 12345, "SLURM_JOB_NODELIST": "nodes", "SLURM_JOB_NUM_NODES": 3, "SLURM_GPUS_ON_NODE": 4}


def two_free_ports():
    while True:
        port = free_port()
        with suppress(OSError, OverflowError), socket.create_server(("127.0.0.1", port + 1)):
            return port


class Job:
    def __init__(self, folder, script, variables):
        self.folder, self.port = folder, variables.get("SERVER_PORT") or two_free_ports()
        defaults = {"SERVER_PORT": self.port, "CUDA_VISIBLE_DEVICES": "2,3,4,5,6"}
        defaults |= {"PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}", "PROCESSES": 1, "LAUNCH_DIR": LAUNCH}
        environment = os.environ | {name: str(value) for name, value in (defaults | variables).items()}
        with open(folder / "log", "w") as log:
            options = {"stdout": log, "stderr": subprocess.STDOUT, "start_new_session": True}
            self.process = psutil.Popen([LAUNCH / script, "my.yaml", "seed=1"], env=environment, cwd=folder, **options)

    @property
    def output(self):
        return (self.folder / "log").read_text()

    def records(self, kind):
        lines = (self.folder / "records").read_text().split("\n")[:-1]
        return sorted((r for r in map(json.loads, lines) if r["kind"] == kind), key=lambda r: r.get("port", 0))

    def wait_for(self, kind, count=1):
        wait_until(lambda: len(self.records(kind)) >= count or self.process.poll() is not None, 30)
        assert self.process.poll() is None, self.output

    def assert_ends(self, code):
        assert self.process.wait(30) == code, self.output
        pids = [server[key] for server in self.records("server") for key in ("pid", "worker")]
        wait_until(lambda: not any(map(is_running, pids)), 10)
        assert not list(self.folder.glob("runs/servers/*-model"))


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def start(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "records").touch()
    programs = {name: f"#!{sys.executable} -S\n{RECORD}{body}" for name, body in PYTHON_STAND_INS.items()}
    for name, text in (programs | {name: f"#!/bin/sh\n{body}\n" for name, body in SHELL_STAND_INS.items()}).items():
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)
    with ExitStack() as cleanup:

        def start(script="with_servers.sh", **variables):
            job = Job(tmp_path, script, variables)
            cleanup.callback(kill_with_workers, job.process)
            return job

        yield start


def test_gpus_are_split_and_the_trainer_gets_healthy_servers(start):
    job = start(SERVER_GPUS=4, SERVER_TP=2, SERVER_FLAGS='--max-model-len 99 -cc {"a":"*"}', CODE=3)
    job.assert_ends(3)
    (trainer,), servers = job.records("trainer"), job.records("server")
    assert [record["env"]["CUDA_VISIBLE_DEVICES"] for record in (trainer, *servers)] == ["2", "3,4", "5,6"]
    urls = f"http://127.0.0.1:{job.port},http://127.0.0.1:{job.port + 1}"
    assert trainer["args"][-4:] == ["train", "my.yaml", "seed=1", f"rollout.servers=[{urls}]"]
    assert trainer["health"] == [200, 200]
    assert servers[0]["env"]["VLLM_SERVER_DEV_MODE"] == "1"
    assert servers[0]["env"]["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] == "0"
    (plan,) = job.records("plan")
    assert plan["args"][2:] == ["my.yaml", "seed=1"] and plan["env"]["SERVER_GPUS"] == "4"
    assert servers[0]["args"] == [
        *("serve", "my model", "--tensor-parallel-size", "2", "--max-model-len", "99", "-cc", '{"a":"*"}'),
        *("--host", "127.0.0.1", "--port", str(job.port)),
    ]


def test_lora_on_a_host_without_gpus_with_vllm_elsewhere(start, tmp_path):
    elsewhere = (tmp_path / "bin" / "vllm").rename(tmp_path / "other vllm")
    job = start(CUDA_VISIBLE_DEVICES="", PLAN="--enable-lora", SERVER_COMMAND=elsewhere, CODE=0)
    job.assert_ends(0)
    (server,) = job.records("server")
    assert "--enable-lora" in server["args"]
    assert server["env"]["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] == "1"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_servers_outlive_a_signal_until_the_trainer_has_saved(start, number):
    job = start()
    job.wait_for("trainer")
    os.killpg(job.process.pid, number)  # the whole group, as a terminal does
    job.assert_ends(7)
    assert [saved["health"] for saved in job.records("saved")] == [[200, 200]]
    assert len(job.records("server")) == 2


def test_a_dead_server_loses_its_workers_and_is_restarted_as_often_as_allowed(start):
    job = start(SERVER_GPUS=1, SERVER_RESTARTS=1)
    job.wait_for("trainer")
    for count in (1, 2):
        job.wait_for("server", count)
        server = job.records("server")[-1]
        os.kill(server["pid"], signal.SIGKILL)
        wait_until(lambda worker=server["worker"]: not is_running(worker), 10)
    wait_until(lambda: "no restart left" in job.output, 10)
    os.kill(job.records("trainer")[0]["pid"], signal.SIGKILL)
    job.assert_ends(128 + signal.SIGKILL)
    assert [server["env"]["CUDA_VISIBLE_DEVICES"] for server in job.records("server")] == ["6", "6"]


def test_a_server_that_cannot_start_is_quoted_and_ends_the_others(start):
    port = two_free_ports()
    job = start(SERVER_PORT=port, BROKEN_PORT=port + 1)
    job.assert_ends(1)
    assert "out of memory" in job.output and f":{port + 1} ended while starting" in job.output
    assert not job.records("trainer")


def test_a_signal_while_waiting_ends_the_servers(start):
    job = start(NEVER_HEALTHY=1)
    job.wait_for("server", 2)
    job.process.terminate()
    job.assert_ends(143)
    assert not job.records("trainer")


def test_a_port_in_use_is_refused(start):
    with socket.create_server(("127.0.0.1", 0)) as other:
        job = start(SERVER_GPUS=1, SERVER_PORT=other.getsockname()[1])
        job.assert_ends(1)
    assert "is in use" in job.output and not job.records("server")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"BAD_CONFIG": 1}, "no such key"),
        ({"script": "slurm.sbatch", "SERVER_NODES": 1, "BAD_CONFIG": 1} | SLURM, "no such key"),
        ({"SERVER_NCCL": "no"}, "must be 0 or 1"),
        ({"SERVER_COMMAND": "no-such-vllm"}, "Set SERVER_COMMAND"),
        ({"SERVER_GPUS": "half"}, "must be a whole number"),
        ({"SERVER_GPUS": 3, "SERVER_TP": 2}, "not a multiple"),
        ({"SERVER_GPUS": 5}, "leaves the trainer none"),
        ({"CUDA_VISIBLE_DEVICES": "0"}, "need a GPU of their own"),
        ({"SERVER_WAIT_S": 0, "NEVER_HEALTHY": 1}, "is not up after"),
        ({"script": "servers.sh", "SERVER_GPUS": 6}, "has 5 GPUs"),
        ({"script": "slurm.sbatch", "SERVER_NODES": 3} | SLURM, "leaves the trainer one of 3"),
        ({"script": "slurm.sbatch", "SERVER_NODES": 1, "SERVER_COMMAND": "no-such-vllm"} | SLURM, "servers ended"),
    ],
)
def test_mistakes_are_named_before_training(start, variables, message):
    job = start(**variables)
    job.assert_ends(1)
    assert message in job.output and not job.records("trainer")


def test_slurm_gives_nodes_to_each_and_stops_only_the_trainer_at_the_time_limit(start):
    job = start("slurm.sbatch", SERVER_NODES=1, SERVER_TP=2, **SLURM)
    job.wait_for("trainer")
    job.process.send_signal(signal.SIGUSR1)
    job.assert_ends(7)
    servers, trainer = (line for line in job.output.splitlines() if line.startswith("srun "))
    assert "--nodes 1 " in servers and "--nodelist 127.0.0.1 " in servers
    assert "--nodes 2 " in trainer and "--nodelist first,second " in trainer
    assert job.records("trainer")[0]["args"][:2] == ["--nnodes", "2"]
    assert job.records("trainer")[0]["health"] == job.records("saved")[0]["health"] == [200, 200]
    assert [plan["args"][2:] for plan in job.records("plan")] == [["my.yaml", "seed=1"]] * 2
    told = [line for line in job.output.splitlines() if line.startswith(("scancel ", "scontrol "))]
    assert told == ["scancel --signal=TERM 12345.5", "scontrol requeue 12345"]


def server_flags(*arguments):
    return runpy.run_path(str(LAUNCH / "server_flags.py"))["arguments"](*arguments)


NCCL = '--weight-transfer-config {"backend":"nccl"}'
USUAL = "--tensor-parallel-size 1 --logprobs-mode processed_logprobs --max-model-len 512"


@pytest.mark.parametrize(
    ("arch", "recipe", "variables", "expected"),
    [
        ("llama", "gsm8k_grpo", {}, f"{USUAL} --dtype bfloat16 {NCCL}"),
        ("llama", "gsm8k_ppo", {"SERVER_NCCL": "0"}, f"{USUAL} --dtype bfloat16"),
        ("llama", "gsm8k_ppo rollout.in_flight=true rollout.lag=1", {"SERVER_GPUS": "0"}, f"{USUAL} --dtype float32"),
        ("llama", "lora model.dtype=float32", {}, f"{USUAL} --dtype bfloat16 --enable-lora --max-lora-rank 32"),
        (
            "qwen3_moe",
            "lora model.lora.rank=33",
            {},
            f"{USUAL} --dtype bfloat16 --enable-lora --max-lora-rank 64 --enable-mixed-moe-lora-format",
        ),
        (
            "qwen3_moe",
            "gsm8k_grpo model.replay_routing=true",
            {},
            f"{USUAL} --dtype bfloat16 --enable-return-routed-experts --enable-prefix-caching {NCCL}",
        ),
        (
            "llama",  # with ten heads
            "ppo_70b parallel.tp=4 rollout.top_p=0.9 data.max_prompt_tokens=20 rollout.max_new_tokens=30",
            {"SERVER_GPUS": "8"},
            f"--tensor-parallel-size 2 --logprobs-mode raw_logprobs --max-model-len 50 --dtype bfloat16 {NCCL}",
        ),
        (
            "llama",
            "gsm8k_grpo data.max_prompt_tokens=20 rollout.max_new_tokens=30 eval.max_new_tokens=70",
            {"SERVER_GPUS": "0"},
            "--tensor-parallel-size 1 --logprobs-mode processed_logprobs --max-model-len 90 --dtype float32",
        ),
    ],
)
def test_the_flags_follow_the_recipe(lab, tmp_path, monkeypatch, arch, recipe, variables, expected):
    for name, value in ({"SERVER_GPUS": "2", "SERVER_COMMAND": "no-such-vllm"} | variables).items():
        monkeypatch.setenv(name, value)
    model, *flags = server_flags(str(tmp_path / "copy"), *recipe.split(), f"model.name={lab.model(arch)}")
    assert model == lab.model(arch) and " ".join(flags) == expected


def test_another_nccl_in_vllms_environment_means_a_folder(tmp_path, monkeypatch, capsys):
    for name in ("ours/python", "theirs/python", "theirs/vllm"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text('#!/bin/sh\ncat "${0%/*}/version"\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "ours" / "python"))
    monkeypatch.setenv("SERVER_COMMAND", str(tmp_path / "theirs" / "vllm"))
    monkeypatch.setenv("SERVER_GPUS", "1")
    (tmp_path / "ours" / "version").write_text("(2, 29, 7)")
    for version, same in (("(2, 29, 7)", True), ("(2, 30, 1)", False)):
        (tmp_path / "theirs" / "version").write_text(version)
        assert ("--weight-transfer-config" in server_flags("", "debug")) == same
        assert ("through a folder" in capsys.readouterr().err) != same


def test_a_model_with_added_tokens_is_written_for_the_servers(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("SERVER_GPUS", "0")
    settings = [f"model.name={lab.model()}", "model.added_tokens=[<a>,<b>,<c>]"]
    assert server_flags(str(tmp_path), "gsm8k_grpo", *settings)[0] == str(tmp_path)
    stored, written = (plain.language_model(folder).state_dict() for folder in (lab.model(), tmp_path))
    assert len(written["lm_head.weight"]) > len(stored["lm_head.weight"])
    assert all(weight.equal(written[name][: len(weight)]) for name, weight in stored.items())
    monkeypatch.setenv("SERVER_MODEL", "my copy")
    assert server_flags(str(tmp_path), "gsm8k_grpo", *settings)[0] == "my copy"


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("dpo", "needs no servers"),
        ("debug rollout.top_k=3 rollout.temperature=0.5", "top_k and top_p need"),
        ("debug model.lora.rank=600", "no adapter above rank 512"),
    ],
)
def test_a_config_that_no_server_suits_is_refused(monkeypatch, recipe, message):
    monkeypatch.setenv("SERVER_GPUS", "0")
    with pytest.raises(UsageError, match=message):
        server_flags("", *recipe.split())
