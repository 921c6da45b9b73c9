# Sourced: activate a virtual environment that holds this checkout's fork, setting up what is
# missing. It lives outside the checkout, as its first build compiles the extension.

te_root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
te_venv="${TE_VENV:-${XDG_CACHE_HOME:-$HOME/.cache}/transformer-engine-dcp/venv}"

# te_step NAME INPUTS COMMAND...: run COMMAND, unless it has succeeded on the same INPUTS.
te_step() {
    local stamp="$te_venv/$1.sha256" digest
    digest="$(cd "$te_root" && find $2 -type f ! -name '*.pyc' | sort | xargs sha256sum | sha256sum)"
    if [ "$(cat "$stamp" 2>/dev/null)" != "$digest" ]; then
        rm -f "$stamp"
        "${@:3}" >&2 && echo "$digest" >"$stamp"
    fi
}

te_requirements() {
    echo "Installing PyTorch and the test tools into $te_venv. The first time, that is 3 GB."
    python -m pip install -r "$te_root/build_tools/requirements.txt"
}

te_install() {
    echo "Installing the fork. The first time, its extension takes about three minutes to compile."
    python -m pip install --no-build-isolation --no-cache-dir "$te_root"
}

[ -x "$te_venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$te_venv" || return
. "$te_venv/bin/activate"
te_step requirements build_tools/requirements.txt te_requirements || return
te_step fork "setup.py CMakeLists.txt 3rdparty/transformer_engine.txt
    3rdparty/transformer_engine_torch.txt build_tools transformer_engine
    te_checkpoint.py te_doctor te_lightning_callbacks.py" te_install || return
