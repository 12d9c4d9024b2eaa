from tests.gpu.check import main


def test_the_check_goes_on_past_a_failure_and_a_hang(tmp_path):
    parts = [
        ("first", ["-c", "1 / 0"], 60),
        ("second", ["-c", "import time; time.sleep(600)"], 0.2),
        ("third", ["-c", "print('figures')"], 60),
    ]
    assert main(tmp_path / "report", parts) and not main(tmp_path / "other", parts[2:])
    report = (tmp_path / "report").read_text()
    for expected in ("first: FAILED", "ZeroDivisionError", "second: STOPPED", "third: passed", "figures"):
        assert expected in report
