import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from grpo_course import CourseError, get_profile, grpo_config, load_log, load_report


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.parametrize(("shared_prefixes", "taught"), [(True, True), (False, True), (True, False)])
def test_two_processes_end_with_equal_weights_and_one_report(shared_prefixes, taught, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    launch += [f"--main_process_port={port}", Path(__file__).parent.with_name("two_processes.py"), tmp_path]
    # On the building a tiny model's replies are all invalid, which would leave no gradient to share.
    run = [
        "run",
        f"{Path(__file__).parent.with_name('toy.py')}:TwoLamps",
        "--json",
        "--out",
        tmp_path / "run",
    ]
    run += ["--reply-tokens=14", f"--set=shared_prefixes={shared_prefixes}"]
    run += ["--set=teacher=random", "--set=warm_steps=60", "--set=warm_learning_rate=3e-3"] if taught else []
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "GRPO_COURSE_TEST_EPISODES": "1"}
    done = subprocess.run(
        [*launch, *run], capture_output=True, text=True, env=os.environ | settings, timeout=600
    )
    assert done.returncode == 0, done.stderr[-3000:]

    (before, first), (_, second) = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert not any(torch.equal(first[name], before[name]) for name in first)
    assert any(row["no_spread"] < 1 for row in load_log(tmp_path / "run"))
    assert json.loads(done.stdout) == load_report(tmp_path / "run")
    assert json.loads(done.stdout)["run"]["processes"] == 2 and len(load_log(tmp_path / "run")) == 4


def test_prompts_must_divide_among_the_processes(monkeypatch, tmp_path):
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(CourseError, match="3 processes can't share"):
        grpo_config(get_profile("dry"), str(tmp_path))
