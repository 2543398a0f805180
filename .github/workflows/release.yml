name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ubuntu-24.04
    # It has nvcc and every Python. CUDA 12.8's runtime works with the drivers for CUDA 12 and 13.
    container: pytorch/manylinux2_28-builder:cuda12.8
    timeout-minutes: 180
    strategy:
      matrix:
        python: [cp310, cp311, cp312, cp313, cp314]
    steps:
      - uses: actions/checkout@v4
      - run: echo "/opt/python/${{ matrix.python }}-${{ matrix.python }}/bin" >> "$GITHUB_PATH"
      - run: pip install auditwheel build patchelf
      - run: python scripts/build_wheels.py --cache /tmp/warpsmith-release
      - if: matrix.python == 'cp312'
        run: python -m build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.python }}
          path: dist/

  publish:
    needs: wheels
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist/
      - uses: pypa/gh-action-pypi-publish@release/v1
