#!/usr/bin/env bash
# Installs what the browser's and Arm's tests run on, into one folder and nowhere else: install_runtimes.sh FOLDER
# It needs npm, pip, and Debian's apt on x86-64. Then set QUANTIZE_MODEL_RUNTIMES to that folder.
set -euo pipefail
mkdir -p "$1"/apt/{lists/partial,archives/partial,parts} "$1/arm"
cd "$1"

npm install --silent --prefix . --no-audit --no-fund --ignore-scripts --no-package-lock \
    onnxruntime-web@1.31.1 @huggingface/transformers@4.3.2 @litertjs/core@2.5.3 &
browser=$!

# Debian 13's qemu is the first there to know the Cortex-A710. This apt has its own lists, and installs nothing.
archive=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p)
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $archive trixie main" >apt/sources.list
touch apt/status
private_apt() {
    apt-get -qq -o "Dir::Etc::SourceList=$PWD/apt/sources.list" -o "Dir::Etc::SourceParts=$PWD/apt/parts" \
        -o "Dir::State=$PWD/apt" -o "Dir::State::status=$PWD/apt/status" -o "Dir::Cache=$PWD/apt" \
        -o APT::Architectures::=amd64 -o APT::Architectures::=arm64 -o "APT::Sandbox::User=$(id -un)" "$@"
}
private_apt update
private_apt install --download-only --no-install-recommends -y {python3.13,libstdc++6}:arm64
private_apt download qemu-user:amd64
for package in apt/archives/*_arm64.deb; do dpkg-deb --extract "$package" arm; done
dpkg-deb --fsys-tarfile qemu-user_*.deb | tar -x -C arm ./usr/bin/qemu-aarch64
ln -sfn usr/lib arm/lib
rm -r apt qemu-user_*.deb

python3 -m pip install -q --target arm/packages --upgrade --only-binary :all: --python-version 3.13 --no-compile \
    --platform manylinux2014_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux_2_28_aarch64 \
    ai-edge-litert==2.4.1 onnxruntime==1.32.0
wait "$browser"
