name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  packages:
    runs-on: ubuntu-24.04
    # The checks install Debian's packages; Ubuntu has Chromium only as a snap.
    container: python:3.11-bookworm
    steps:
      - uses: actions/checkout@v5
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: dtolnay/rust-toolchain@stable
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/full
      # Only the packages for the released platforms are published.
      - run: rm dist/*-native.tar.gz dist/*-linux_x86_64.whl
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: dist/
          if-no-files-found: error

  # The other two wheels, on the real systems.
  demo:
    needs: packages
    strategy:
      matrix:
        os: [windows-2022, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v5
        with:
          name: packages
          path: dist
      - run: pip install --no-index --only-binary loadquant --find-links dist loadquant
      - run: loadquant demo
      - run: python -c "import loadquant; print(loadquant.probe())"

  # Each index gets the packages only once its token is among the repository's secrets.
  publish:
    needs: demo
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      HAS_PYPI_TOKEN: ${{ secrets.PYPI_TOKEN != '' }}
      HAS_REGISTRY_TOKEN: ${{ secrets.COMFY_REGISTRY_TOKEN != '' }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v5
        with:
          name: packages
          path: dist
      - run: scripts/publish github "$GITHUB_REF_NAME"
        env:
          GH_TOKEN: ${{ github.token }}
      - if: env.HAS_PYPI_TOKEN == 'true'
        run: pip install twine && scripts/publish pypi "$GITHUB_REF_NAME"
        env:
          PYPI_TOKEN: ${{ secrets.PYPI_TOKEN }}
      - if: env.HAS_REGISTRY_TOKEN == 'true'
        run: pip install comfy-cli && scripts/publish registry "$GITHUB_REF_NAME"
        env:
          COMFY_REGISTRY_TOKEN: ${{ secrets.COMFY_REGISTRY_TOKEN }}
          COMFY_PUBLISHER_ID: ${{ vars.COMFY_PUBLISHER_ID }}
