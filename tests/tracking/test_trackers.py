import json
import struct
import sys
from typing import get_args
from unittest.mock import Mock, call

import pytest
from accelerate import PartialState, tracking

from rlhf_trainer.config.schema import Tracker
from tests.tracking.samples import HOSTILE, SPELT, evaluated, healthy, log_steps, read_lines, sample_line

SECRET = "hunter2-for-the-scorer"
REWARD = {"sources": [{"url": "http://localhost/score", "headers": {"Authorization": SECRET}}]}


@pytest.fixture
def wandb(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path_factory.mktemp("wandb")))
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


def wandb_records(folder):
    """The records of the folder's offline runs. Each file is a LevelDB log after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, at, pending = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            _, size, kind = struct.unpack_from("<IHB", data, at)
            pending += data[at + 7 : at + 7 + size]
            at += 7 + size
            at += -at % 32768 if -at % 32768 < 7 else 0
            if kind in (1, 4):  # a whole record, or the last part of one
                yield Record.FromString(pending)
                pending = b""


def test_wandb_gets_metrics_config_and_samples_and_keeps_its_run_on_resume(tmp_path, wandb, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["rlhf-trainer", "train", f"reward.sources.0.headers.Authorization={SECRET}"])
    keys = {"logging": {"trackers": ["wandb"], "project": "reviews"}, "reward": REWARD, "lines": [sample_line(HOSTILE)]}
    log_steps(tmp_path, [0, 1, 2], total=3, **keys)
    log_steps(tmp_path, [3], resumed=2, **keys)
    assert "Warning" not in capsys.readouterr().out

    records = list(wandb_records(tmp_path))
    runs = [record.run for record in records if record.HasField("run")]
    assert {(run.project, run.run_id) for run in runs} == {("reviews", (tmp_path / "wandb_id").read_text())}
    assert {item.key: json.loads(item.value_json) for item in runs[0].config.update}["kl"]["reward_coef"] == 0.05
    rows = [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert [(row["_step"], row["kl/sequence"]) for row in rows] == [(s, healthy(s)["kl/sequence"]) for s in range(4)]
    tables = [json.loads(path.read_text()) for path in tmp_path.glob("wandb/offline-run-*/files/media/table/*")]
    expected = [[0, f"prompt {SPELT}", f"{SPELT} seen end", 0.75, "stop"]]
    assert [table["data"] for table in tables] == [expected, expected]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]

    log_steps(tmp_path, [1], **keys)
    assert len({record.run.run_id for record in wandb_records(tmp_path) if record.HasField("run")}) == 2


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    keys = {"logging": {"trackers": ["tensorboard"]}, "reward": REWARD, "lines": [sample_line(f"{HOSTILE}\n```\n# x")]}
    log_steps(tmp_path, [1, 2, 3], total=4, metrics=lambda step: {"train/loss": step}, **keys)
    log_steps(tmp_path, [3, 4], resumed=2, metrics=lambda step: {"train/loss": -step}, **keys)
    board = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in board.Scalars("train/loss")] == [(1, 1), (2, 2), (3, -3), (4, -4)]
    samples, config = (
        board.Tensors(f"{tag}/text_summary")[0].tensor_proto.string_val[0] for tag in ("samples", "config")
    )
    assert b"reward_coef" in config and SECRET.encode() not in config

    from tensorboard.plugin_util import markdown_to_safe_html

    html = markdown_to_safe_html(samples)
    assert html.startswith("<pre><code>") and html.count("<") == 4 and "&lt;script&gt;" in html


@pytest.mark.parametrize("method", ["__init__", "add_scalar", "close"])
def test_a_failing_tracker_is_reported_once_and_the_run_goes_on(tmp_path, monkeypatch, capsys, method):
    def fail(*args, **kwargs):
        raise ConnectionError("gone")

    monkeypatch.setattr(pytest.importorskip("torch.utils.tensorboard").SummaryWriter, method, fail)
    log_steps(tmp_path, [1, 2, 3], logging={"trackers": ["tensorboard"]})
    assert capsys.readouterr().out.count("tensorboard failed") == 1
    assert len(read_lines(tmp_path / "metrics.jsonl")) == 3


def test_a_bad_wandb_setting_leaves_the_other_tracker_running(tmp_path, wandb, capsys):
    pytest.importorskip("tensorboard")
    log_steps(tmp_path, [1], logging={"trackers": ["wandb", "tensorboard"], "project": "no/slash"})
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines() if "failed" in line] == ["wandb"]
    assert b"kl/sequence" in next((tmp_path / "tensorboard").iterdir()).read_bytes()


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    return pytest.importorskip("mlflow")


def test_mlflow_gets_metrics_and_config_and_hears_of_a_failure(tmp_path, mlflow, capsys):
    keys = {"logging": {"trackers": ["mlflow"], "project": "reviews"}, "reward": REWARD}
    log_steps(tmp_path / "good", [1, 2], metrics=lambda step: {"eval/pass@1": step / 4, "reward/a+b/mean": 1}, **keys)
    with pytest.raises(ZeroDivisionError):  # with a value that is too long for MLflow
        log_steps(tmp_path / "bad", [1], metrics=lambda step: 1 / 0, data={"prompt_template": "x" * 7000}, **keys)
    assert "Warning" not in capsys.readouterr().out

    runs = {run.info.run_name: run for run in mlflow.search_runs(experiment_names=["reviews"], output_format="list")}
    assert {name: run.info.status for name, run in runs.items()} == {"good": "FINISHED", "bad": "FAILED"}
    history = mlflow.MlflowClient().get_metric_history(runs["good"].info.run_id, "eval/pass_at_1")
    assert [(point.step, point.value) for point in history] == [(1, 0.25), (2, 0.5)]
    assert "'reward_coef': 0.05" in runs["good"].data.params["kl"]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def test_the_trackers_take_the_names_of_sets_and_of_users_metrics(tmp_path, wandb, mlflow, capsys):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    metrics = evaluated(0, ["hard ones", "数学 v1."]) | {"loss/kept (%)": 0.5, "advantage/a//b/..": 0.25}
    keys = {"logging": {"trackers": ["wandb", "tensorboard", "mlflow"], "project": "names"}}
    log_steps(tmp_path / "run", [1], metrics=lambda _: metrics, **keys)
    assert "Warning" not in capsys.readouterr().out

    board = events.EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert set(board.Tags()["scalars"]) == set(metrics)
    items = [item for record in wandb_records(tmp_path / "run") for item in record.history.item]
    assert {item.key or "/".join(item.nested_key) for item in items} >= set(metrics)
    (run,) = mlflow.search_runs(experiment_names=["names"], output_format="list")
    assert sorted(run.data.metrics.values()) == sorted(metrics.values())
    assert run.data.metrics["eval/hard ones/pass_at_16_stderr"] == 0.03


def test_the_config_takes_all_of_accelerates_trackers():
    assert set(get_args(Tracker)) == set(tracking.LOGGER_TYPE_TO_CLASS)


def test_a_tracker_without_an_adapter_runs_and_leaves_accelerate_as_it_was(tmp_path, monkeypatch):
    """Comet's package is stood in for; accelerate's class for it is the real one."""
    comet = Mock(__version__="3.50.0")
    monkeypatch.setitem(sys.modules, "comet_ml", comet)
    monkeypatch.setattr(PartialState, "_shared_state", {})
    logger = tracking.logger
    keys = {"logging": {"trackers": ["comet_ml"], "project": "reviews"}, "reward": REWARD}
    log_steps(tmp_path, [1, 2], metrics=lambda step: {"train/loss": step / 4}, **keys)

    comet.start.assert_called_once_with(project_name="reviews")
    experiment = comet.start.return_value
    assert experiment.log_metric.call_args_list == [call("train/loss", 0.25, step=1), call("train/loss", 0.5, step=2)]
    (config,) = experiment.log_parameters.call_args.args
    assert config["kl"]["reward_coef"] == 0.05 and SECRET not in str(config)
    experiment.end.assert_called_once()
    assert PartialState._shared_state == {} and tracking.logger is logger
