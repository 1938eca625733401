# All that Tandem needs to build and pass its tests, from conda-forge and without root:
#
#   conda env create -f environment.yml && conda activate tandem && scripts/test
name: tandem
channels: [conda-forge, nodefaults]
dependencies:
  - gcc_linux-64=12
  - gxx_linux-64=12
  - sysroot_linux-64=2.28  # so that the programs run on older distributions
  - cmake>=3.25
  - ninja
  - ccache
  - pkg-config
  - openmpi=5
  - cli11
  - fmt
  - libboost-devel
  - libcurl
  - libedit
  - libhwy
  - icu
  - libutf8proc
  - nlohmann_json
  - openssl
  - pcre2
  - prometheus-cpp
  - python=3.12  # whose pip fetches XGrammar
  - simdjson
  - spdlog
  - yaml-cpp
  # For GPUs.
  - cuda-version=12.4
  - cuda-nvcc
  - cuda-cudart-static
  - cuda-nvtx-dev
  - libcublas-dev
  - nccl
  # For the tests.
  - binutils  # addr2line, with which the emulator names kernels
  - curl
  - gtest
  - gmock
  - anthropic>=0.70
  - jsonschema>=4.18
  - pytest>=8
  - pytest-xdist>=3.5
  - pytorch>=2.13=cpu*
  - transformers>=5
  - jinja2>=3.1
  - matplotlib-base>=3.8
  - numpy>=2
  - openai>=2
  - prometheus_client>=0.20
