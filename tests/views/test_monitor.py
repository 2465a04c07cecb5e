from grpo_course.views.monitor import progress
from tqdm import std


def test_a_progress_bar_does_not_flood_a_log_file(capsys, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(std, "time", lambda: now[0])
    with progress("self-play", 60) as bar:
        for _ in range(60):
            now[0] += 1
            bar.update()
    drawings = capsys.readouterr().err.split("\r")[1:]
    assert len(drawings) == 5 and "100%" in drawings[-1]  # the start, every 20 s, and the end
