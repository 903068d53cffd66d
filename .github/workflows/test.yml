name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - name: Install the libraries that SUMO links to
        run: sudo apt-get update && sudo apt-get install -y libatomic1 libgl1 libx11-6 libxext6 libxrender1
      - run: make test
