name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { torch: "torch==2.11.*", cuda: "12.8" }
          - { torch: "torch", cuda: "13.0" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Make room for PyTorch and the toolkit
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install nvcc and GoogleTest
        env:
          CUDA: ${{ matrix.cuda }}
        run: |
          wget -q https://developer.download.nvidia.com/compute/cuda/repos/ubuntu2404/x86_64/cuda-keyring_1.1-1_all.deb -O /tmp/keyring.deb
          sudo dpkg -i /tmp/keyring.deb
          sudo apt-get update
          sudo apt-get install -y "cuda-nvcc-${CUDA/./-}" "cuda-cudart-dev-${CUDA/./-}" libgtest-dev
          echo "/usr/local/cuda-$CUDA/bin" >> "$GITHUB_PATH"
      - run: pip install --no-cache-dir "${{ matrix.torch }}"
      - run: .ci/run
