"""A real JupyterLab, in a real browser."""

import contextlib
import os
import runpy
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import Error, expect, sync_playwright

LESSON = Path(__file__).parents[2] / "notebooks/01_environments.ipynb"
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
]


@pytest.fixture
def page():
    expect.set_options(timeout=180_000)
    with sync_playwright() as playwright:
        found = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
        try:
            browser = playwright.chromium.launch(
                executable_path=found, channel=None if found else "chrome", args=QUIET
            )
        except Error:
            if os.environ.get("CI"):
                raise
            pytest.skip("Install Chromium or Chrome, or put its path in CHROMIUM.")
        yield browser.new_page(viewport={"width": 1366, "height": 768})
        browser.close()


@pytest.fixture
def lesson_address(tmp_path):
    shutil.copy(LESSON, tmp_path)
    (settings := tmp_path / "settings/@jupyterlab/notebook-extension").mkdir(parents=True)
    (settings / "tracker.jupyterlab-settings").write_text('{"windowingMode": "none"}')
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port, token = spare.getsockname()[1], secrets.token_hex()
    command = [
        sys.executable,
        "-m",
        "jupyterlab",
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        f"--port={port}",
    ]
    command += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly", "--expose-app-in-browser"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    command += runpy.run_path(str(LESSON.parents[1] / "start.py"))["LAB_OPTIONS"]
    own = {"JUPYTER_TOKEN": token, "JUPYTERLAB_SETTINGS_DIR": str(tmp_path / "settings")}
    own |= dict.fromkeys(
        ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTERLAB_WORKSPACES_DIR"), str(tmp_path / "own")
    )
    server = subprocess.Popen(command, cwd=tmp_path, env=os.environ | own)
    try:
        while server.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/lab/tree/{LESSON.name}?token={token}"
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):  # on a busy machine, JupyterLab may never stop
            server.wait(30)
        server.kill()
        server.wait()


def test_a_learner_runs_a_lesson_and_plays_the_building(lesson_address, page):
    page.goto(lesson_address)
    expect(page.get_by_text("Run this cell to play by hand")).to_be_attached()
    expect(page.get_by_text("| Idle")).to_be_attached()
    page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
    widget = page.locator(".widget-vbox")
    expect(widget).to_contain_text("Turn 1")
    expect(page.locator(".jp-InputPrompt", has_text="*")).to_have_count(0)
    expect(page.locator('[data-mime-type="application/vnd.jupyter.stderr"]')).to_have_count(0)
    expect(page.locator(".jp-OutputArea", has_text="Not attempted yet")).to_have_count(3)

    widget.locator("textarea").fill(
        '<b id="planted">cool</b> {"hvac_power_level": 0.3, "thermal_charge_rate": 1}'
    )
    widget.get_by_role("button", name="Play").click()
    expect(widget).to_contain_text("Turn 2\nhour 2")
    expect(widget.locator("pre").last).to_contain_text('<b id="planted">')
    assert page.locator("#planted").count() == 0

    reply = '{"hvac_power_level": 0.3, "thermal_charge_rate": 0}'
    widget.get_by_role("button", name="Start again").click()
    expect(widget).to_contain_text("Turn 1\n")
    widget.locator("textarea").fill(reply)
    for turn in range(1, 13):
        expect(widget).to_contain_text(f"Turn {turn}\n")
        widget.get_by_role("button", name="Play").click()
    expect(widget).to_contain_text("Score: 0.36")
    expect(widget).to_contain_text("bill in dollars")
    expect(widget.get_by_role("button", name="Play")).to_be_disabled()

    page.evaluate("jupyterapp.commands.execute('docmanager:save')")
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    page.reload()
    expect(page.get_by_text("Run this cell to play by hand")).to_be_attached(timeout=30_000)
    expect(page.get_by_text("model not found")).to_have_count(0)


TRAINING = """import grpo_course as course
import pathlib, time

agent = course.load_agent(course.get_profile("dry", steps=10))
with course.Monitor(10) as monitor:
    def on_step(row):
        monitor(row)
        while row["step"] == 1 and not pathlib.Path("seen").exists():
            time.sleep(0.1)

    course.train(agent, course.make_env("building"), on_step=on_step)
"""


def test_a_training_cells_plot_changes_as_it_runs(lesson_address, page, tmp_path):
    notebook = nbformat.read(LESSON, 4)
    notebook.cells = [nbformat.v4.new_code_cell(TRAINING)]
    nbformat.write(notebook, tmp_path / LESSON.name)
    page.goto(lesson_address)
    expect(page.get_by_text("| Idle")).to_be_attached()
    page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
    plot = page.locator(".jp-OutputArea img")
    expect(plot).to_have_count(1)
    first = plot.get_attribute("src")
    (tmp_path / "seen").touch()
    expect(plot).not_to_have_attribute("src", first)
    expect(page.locator(".jp-InputPrompt", has_text="*")).to_have_count(0)
    expect(plot).to_have_count(1)
