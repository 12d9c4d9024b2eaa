import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf_trainer.cli.report import command
from rlhf_trainer.errors import UsageError
from rlhf_trainer.tracking.charts import Curve, line_chart
from tests.tracking.samples import HOSTILE, SPELT, healthy, log_steps, pair_line, sample_line, save_evaluation


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def words(self):
        return " ".join(self.text.split())


def read_page(path):
    return Page(path.read_text(encoding="utf-8"))


def drawn(svg):
    """Each curve's points, read back through the chart's own tick labels."""
    root = ElementTree.fromstring(svg)
    labels = [e for e in root.findall("{*}text") if re.fullmatch(r"[-+.e\d]+", e.text)]

    def read(pixel, axis, anchor):
        ticks = [(float(e.get(axis)), float(e.text)) for e in labels if e.get("text-anchor") == anchor]
        (a, low), (b, high) = ticks[0], ticks[-1]
        return low + (float(pixel) - a) / (b - a) * (high - low)

    curves = [[point.split(",") for point in line.get("points").split()] for line in root.findall("{*}polyline")]
    return [[(read(x, "x", "middle"), read(y, "y", "end")) for x, y in curve] for curve in curves]


def test_a_runs_page(tmp_path):
    log_steps(tmp_path, range(1, 26), metrics=lambda step: healthy(step) | {"response_length/clip_ratio": 1.0})
    page = read_page(tmp_path / "report.html")
    charts = {attributes["aria-label"] for tag, attributes in page.elements if tag == "svg"}
    assert {"Score", "Score against KL", "critic/score/max"} <= charts
    assert re.findall(r"Step (\d+)", page.text) == ["1", "25"]
    assert "step 3. Most responses are cut off" in page.words()
    assert "update_actor2.5 min60%" in page.words()
    tokens = [(a["class"], a["style"]) for _, a in page.elements if a.get("title", "").startswith("advantage")]
    assert tokens == [("up", "--a:0.6"), ("down", "--a:0.3")] * 2


def test_runs_are_laid_over_one_another(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = [log_steps(tmp_path / name / "run", [1, 2], optimizer={"lr": lr}) for name, lr in (("a", 0.25), ("b", 0.5))]
    command(runs)
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    score = re.search(r"<svg.*?</svg>", html)[0]
    assert len({line.get("stroke") for line in ElementTree.fromstring(score).findall("{*}polyline")}) == 2
    assert all(str(run)[-20:] in score for run in runs)
    assert Page(html).words().endswith("optimizer.lr0.250.5")


@pytest.mark.parametrize(("algorithm", "lines"), [("dpo", [pair_line()]), ("sft", [])])
def test_offline_runs(tmp_path, algorithm, lines):
    log_steps(tmp_path, [1, 2], metrics=lambda step: {"train/loss": 1 / step}, lines=lines, algorithm=algorithm)
    words = read_page(tmp_path / "report.html").words()
    assert "1 → 0.5" in words and "against KL" not in words
    assert ("rejected_logratio -0.2, margin 0.7" if lines else "no rollout files") in words


@pytest.mark.parametrize("metrics", ["", '{"step": 1, "train/loss": 2}\n{"step": 2, "tra'])
def test_a_folder_with_only_unfinished_metrics(tmp_path, metrics):
    (tmp_path / "metrics.jsonl").write_text(metrics)
    command([tmp_path])
    assert ("2 → 2" in read_page(tmp_path / "report.html").words()) == bool(metrics)


def test_a_curve_shows_the_logged_values(tmp_path):
    log_steps(tmp_path, range(11), metrics=lambda step: healthy(step) if step else {"eval/score/mean": 0.4})
    command([tmp_path], curve="critic/score/mean")
    training, evaluation = drawn((tmp_path / "curve.svg").read_text(encoding="utf-8"))
    assert training == [pytest.approx((s, healthy(s)["critic/score/mean"]), abs=2e-3) for s in range(1, 11)]
    assert evaluation == [pytest.approx((0, 0.4), abs=2e-3)]


def test_a_long_curve_is_thinned_but_keeps_its_spike():
    (points,) = drawn(line_chart("norm", [Curve("run", [(s, 100.0 * (s == 7777)) for s in range(20_000)], "red")]))
    assert len(points) < 500
    assert max(points, key=lambda point: point[1]) == pytest.approx((7777, 100), rel=1e-2)


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=5))
def test_any_finite_values_are_drawn_inside_the_chart(values):
    root = ElementTree.fromstring(line_chart(HOSTILE, [Curve(HOSTILE, list(enumerate(values)), "red")], legend=True))
    for point in root.find("{*}polyline").get("points").split():
        x, y = map(float, point.split(","))
        assert 0 < x < float(root.get("width")) and 0 < y < float(root.get("height"))


def test_bad_requests_change_nothing(tmp_path):
    metrics = log_steps(tmp_path, [1]) / "metrics.jsonl"
    before = metrics.read_bytes()
    with pytest.raises(UsageError, match="Did you mean kl/sequence"):
        command([tmp_path], curve="kl/sequenc")
    with pytest.raises(UsageError, match=r"ends in \.html"):
        command([tmp_path], output=metrics)
    with pytest.raises(UsageError, match=r"absent holds no metrics\.jsonl"):
        command([tmp_path, tmp_path / "absent"])
    assert metrics.read_bytes() == before


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_model_text_stays_text_in_a_browser(tmp_path):
    held_out = {f"eval/reward/{HOSTILE}/mean": 1.0, "eval/loss": 1.0, "eval/a/loss": 1.0, "eval/<img src=x>/loss": 1.0}

    def metrics(step):
        return healthy(step) | {f'"><script>/{HOSTILE}': 1.0, f"timing_s/{HOSTILE}": 1.0} | held_out

    online = log_steps(tmp_path / '"><img src=x>', [1, 2], metrics=metrics, lines=[sample_line(HOSTILE)])
    offline = log_steps(tmp_path / "pairs", [1], lines=[pair_line(HOSTILE)], data={"system_prompt": "<script>"})
    save_evaluation(online, 2, [sample_line(HOSTILE, title=HOSTILE, rewards={HOSTILE: 1.0})])
    path = tmp_path / "page.html"
    command([online, offline], output=path)
    # The escaping must hold without the page's content policy.
    html, removed = re.subn(r"<meta http-equiv.*", "", path.read_text(encoding="utf-8"))
    assert removed == 1
    path.write_text(html, encoding="utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --no-proxy-server" + " --no-sandbox" * (os.geteuid() == 0)
    browser = ["chromium", *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}/user"]
    dom = subprocess.run([*browser, "--dump-dom", path.as_uri()], capture_output=True, timeout=120, check=True).stdout
    page = Page(dom.decode())
    # Prompt and token at two steps and held out, a pair's three texts, a stage, a set, and a source twice.
    assert page.text.count(SPELT) == 13
    assert not {tag for tag, _ in page.elements} & {"script", "img", "link", "iframe"}
    assert not [name for _, attributes in page.elements for name in attributes if name in ("src", "href", "onerror")]
