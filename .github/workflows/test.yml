name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/setup-node@v4
        with:
          node-version: 20 # runs Perfetto
      - name: Install the programs that tests use
        run: sudo apt-get update && sudo apt-get install --yes faketime libbpf1 socat
      # With CI set, a test that lacks root or a program would fail. Here it skips, and says so.
      - name: Test
        run: env -u CI make test
