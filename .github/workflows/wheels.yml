name: wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint

  lower-bounds:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      - run: make test-lowest test-safety

  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.10
            3.13
      - name: Test the core
        run: cargo test -p rollstore-core
      - name: Build the wheel and the sdist
        run: make dist
      - name: Run the main job from the wheel
        run: |
          .ci/check-install .venv/main/bin/uv 3.10 dist/*.whl
          .ci/check-install .venv/main/bin/uv 3.13 dist/*.whl
      - name: Test the wheel
        run: |
          wheels=(dist/*.whl)
          .venv/main/bin/uv pip install --python .venv/main "${wheels[0]}[all]" --group test --overrides .ci/overrides.txt
          # Without CI set, the tests of a package that has no build for this platform skip.
          env -u CI .venv/main/bin/python -m pytest -n 2 --dist loadfile
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.os }}
          path: dist/
