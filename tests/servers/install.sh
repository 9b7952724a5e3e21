#!/usr/bin/env bash
# Install llama.cpp, Ollama and LiteLLM under .cache/servers, and write the model that they serve.
set -euo pipefail
cd "$(dirname "$0")/../.."
into=$PWD/.cache/servers

if ! command -v micromamba >/dev/null; then
    echo "make servers needs micromamba, to install llama.cpp and Ollama from conda-forge." >&2
    exit 1
fi

# Each gets a prefix of its own: Ollama's runner crashes if it finds llama.cpp's libraries.
conda() { micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "$into/$1" "$2"; }
rm -rf "$into"
conda llama.cpp "llama.cpp=9222=cpu*"
conda ollama "ollama=0.24.0=cpu*"

.venv/bin/uv venv --quiet --python .venv/bin/python "$into/litellm"
.venv/bin/uv pip install --quiet --python "$into/litellm" "litellm[proxy]==1.108.22" "gguf==0.19.0"
"$into/litellm/bin/python" tests/servers/make_model.py "$into/model.gguf"
