"""Weights over NCCL and routed experts, against the mock. Every run is replayed by the plain trainer."""

import re
import threading
from contextlib import ExitStack, contextmanager

import pytest
import torch

from rlhf_trainer.errors import RunError, UsageError
from tests.servers import mock
from tests.servers.mock import MockServer, gloo_for_nccl
from tests.support.runs import assert_matches_plain

GRPO = {"algorithm": "grpo", "rollout.samples_per_prompt": 3, "rollout.prompts_per_step": 2, "optimizer.lr": 0.02}
GRPO |= {"rollout.max_new_tokens": 6, "rollout.server_wait_s": 0}
REPLAY = {"model.replay_routing": True}


@pytest.fixture
def serve():
    with ExitStack() as servers:

        def start(model, **options):
            server = MockServer(model, **options)
            servers.callback(server.die)
            return server

        yield start


def train(lab, servers, settings=None, patch=gloo_for_nccl, **layout):
    own = {"model.name": servers[0].name, "rollout.servers": [server.url for server in servers]}
    return lab.run(GRPO | own | (settings or {}), patch=patch, **layout)


def assert_on_policy(run):
    assert_matches_plain(run)
    assert all(metrics["training/rollout_probs_diff_max"] < 1e-4 for metrics in run.metrics)


def mixture(lab):
    """Its first layer is dense, so that a layer's number is not its number among those with experts."""
    return lab.model("deepseek_v3", num_hidden_layers=3)


@pytest.mark.parametrize(
    ("arch", "layout"),
    [
        ("llama", {"tp": 2}),
        pytest.param("qwen3_moe", {"dp": 2, "tp": 2}, marks=pytest.mark.slow),
        pytest.param("gpt_oss", {}, marks=pytest.mark.slow),
    ],
)
def test_weights_arrive_by_broadcast_a_layer_at_a_time(lab, serve, arch, layout):
    servers = [serve(lab.model(arch), workers=2), serve(lab.model(arch))]
    run = train(lab, servers, **layout)
    assert_on_policy(run)
    assert run.metrics[0]["actor/grad_norm"] > 0.1  # so the first weights would not pass for the second
    for server in servers:
        assert len(server.calls("/init_weight_transfer_engine")) == 1
        sent = [call["update_info"]["names"] for call in server.calls("/update_weights")]
        layers = [{match and match[1] for match in (re.search(r"\.(\d+)\.", name) for name in names)} for names in sent]
        updates = len(server.calls("/finish_weight_update"))
        assert updates >= 2 and [layer for layer in layers if layer != {None}] == [{"0"}, {"1"}] * updates
        assert sorted(name for names in sent for name in names) == sorted([*server.weights] * updates)
    assert not list(run.folder.glob("served-*"))


@pytest.mark.slow
def test_a_shared_critic_stays_with_the_trainer(lab, serve):
    options = {"algorithm": "ppo", "critic.shared": True, "critic.lr": 0.2, "reference.sync_every": 2}
    assert_matches_plain(train(lab, [serve(lab.model())], options | {"steps": 4, "rollout.lag": 1}))


def test_a_server_dies_in_a_broadcast_and_returns(lab, serve, caplog):
    def die(server, route, body):
        second = len(server.calls("/finish_weight_update")) == 1 and not died
        if second and route == "/update_weights" and ".1." in body["update_info"]["names"][0]:
            died.append(len(server.exchanges))
            server.die()

    def revive(server, route, body):
        if died and route == "/finish_weight_update" and len(server.calls(route)) == 1:
            dying.start()

    @contextmanager
    def watched():
        with gloo_for_nccl() as opened:
            yield
        groups.extend(opened)

    died, groups = [], []
    dying, steady = serve(lab.model(), before=die), serve(lab.model(), before=revive)
    assert_on_policy(train(lab, [dying, steady], {"steps": 4}, watched))
    assert f"{dying.url} cannot be reached" in caplog.text and f"{dying.url} is back" in caplog.text
    # Only the broken group has tensors that nobody waited for.
    assert sorted(bool(group.held) for group in groups) == [False, False, True]
    routes = [route for route, *_ in dying.exchanges[died[0] :]]
    assert routes.index("/finish_weight_update") < routes.index("/inference/v1/generate")
    torch.testing.assert_close(dying.weights, steady.weights, rtol=0, atol=0)


def test_a_server_that_a_killed_trainer_left_in_an_update_serves_the_next(lab, serve):
    server = serve(lab.model())
    assert server.answer("/start_weight_update", None)[0] == 200
    assert_on_policy(train(lab, [server], {"steps": 1}))
    assert all(status == 200 for _, _, status, _ in server.exchanges)  # a failed call confuses vLLM's workers


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(
    ("greeting", "cause"),
    [("fails", "Mismatched NCCL version"), ("has no id", "does not tell its id"), ("hangs", "no GPU")],
)
def test_a_group_that_cannot_form_is_named_with_the_remedy(lab, serve, monkeypatch, greeting, cause):
    def allreduce(group, tensors):
        threads.append(threading.current_thread())
        if greeting == "fails":
            raise RuntimeError("NCCL error: invalid usage\nLast error:\nMismatched NCCL version detected")
        if greeting == "hangs":
            group._store.set("0", bytes(mock.ID_BYTES))
            group.aborted.wait()

    def refuse(server, route, body):
        assert route != "/init_weight_transfer_engine", "no GPU"

    threads = []
    monkeypatch.setattr(mock.Group, "allreduce", allreduce)
    with pytest.raises(UsageError, match=f"{cause}.* without --weight-transfer-config"):
        train(lab, [serve(lab.model(), before=refuse)])
    (thread,) = threads
    thread.join()


@pytest.mark.parametrize("layout", [{}, pytest.param({"dp": 2, "tp": 2}, marks=pytest.mark.slow)])
def test_routed_experts_are_replayed_across_aborted_calls(lab, serve, layout):
    server = serve(mixture(lab), routes=True, cut=4)
    run = train(lab, [server], REPLAY, **layout)
    assert_on_policy(run)
    assert [metrics["moe/routing_agreement"] for metrics in run.metrics] == [1, 1]
    assert any(len(line["response_ids"]) > server.cut for line in run.rollout(1))


def test_experts_in_a_wrong_layer_order_fail_that_comparison(lab, serve):
    server = serve(mixture(lab), routes=True)
    server.layer_order = [0, 2, 1]
    run = train(lab, [server], REPLAY | {"steps": 1})
    assert run.metrics[0]["training/rollout_probs_diff_max"] > 1e-3
    with pytest.raises(AssertionError, match="old_logprobs at step 1"):
        assert_matches_plain(run)


@pytest.mark.parametrize("change", [lambda chosen: chosen + 5, lambda chosen: chosen[:, :1]], ids=["unknown", "fewer"])
def test_experts_that_the_model_cannot_choose_are_refused(lab, serve, monkeypatch, change):
    server = serve(mixture(lab), routes=True)
    routes = server._routes

    def wrong():
        server._chosen.update({layer: change(chosen) for layer, chosen in server._chosen.items()})
        return routes()

    monkeypatch.setattr(server, "_routes", wrong)
    with pytest.raises(RunError, match="chose experts that"):
        train(lab, [server], REPLAY)


def test_a_server_without_routed_experts_is_refused(lab, serve):
    with pytest.raises(UsageError, match="--enable-return-routed-experts"):
        train(lab, [serve(mixture(lab))], REPLAY)
