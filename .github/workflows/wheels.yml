name: wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Allow the network namespaces that Ray's tests run in
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run

  lower-bounds:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      - run: make test-lowest test-safety

  # One abi3 wheel serves every Python of its platform.
  build:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: cargo test -p rollstore-core
      - if: runner.os == 'Linux'
        run: make dist
      - if: runner.os != 'Linux'
        run: |
          python -m pip install maturin
          maturin build --release --strip --out dist
      - name: Keep only one sdist
        if: matrix.os == 'ubuntu-24.04-arm'
        run: rm dist/*.tar.gz
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.os }}
          path: dist/

  test:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: dist-${{ matrix.os }}
          path: dist/
      - name: Install the wheel
        run: |
          python -m pip install uv
          wheels=(dist/*.whl)
          uv pip install --system --torch-backend cpu "${wheels[0]}[formats,plot,video]" --group core-test
      - name: Run the main job
        run: |
          python examples/quickstart.py
          rollstore verify data/quickstart
      # Without CI set, the tests of a package that is not installed skip.
      - run: env -u CI python -m pytest -n 2 --dist loadfile @tests/platforms/core.txt
      - run: python tests/platforms/exchange.py write exchange/${{ matrix.os }}
      - if: matrix.python == '3.12'
        uses: actions/upload-artifact@v4
        with:
          name: exchange-${{ matrix.os }}
          path: exchange/

  # Each platform opens what all four wrote.
  exchange:
    needs: test
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v4
        with:
          name: dist-${{ matrix.os }}
          path: dist/
      - uses: actions/download-artifact@v4
        with:
          pattern: exchange-*
          merge-multiple: true
          path: exchange/
      - run: |
          python -m pip install uv
          uv pip install --system --torch-backend cpu dist/*.whl --group core-test
          for folder in exchange/*; do python tests/platforms/exchange.py check "$folder"; done

  # PyPI must list this workflow and the environment "pypi" as a trusted publisher of rollstore.
  publish:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: [ci, lower-bounds, exchange]
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist/
      - name: Check that the tag names this version
        run: test -f "dist/rollstore-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: pypa/gh-action-pypi-publish@release/v1
