name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
  schedule:
    - cron: "17 5 * * 1" # weekly, against the newest versions that pyproject.toml allows

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.14", "3.15"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      # The runners come with Chrome, which the browser test finds.
      - if: github.event_name != 'schedule'
        run: python start.py test
      - if: github.event_name == 'schedule'
        run: python start.py test --newest

  simulated-t4: # a simulation on a CPU: no GPU is used
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13" # Colab's
      - run: python tools/simulate_t4.py
