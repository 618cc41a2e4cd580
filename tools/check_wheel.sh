#!/usr/bin/env bash
# Builds the sdist and, from it, a wheel in dist/. Then installs the wheel in a clean environment outside the
# checkout, and runs it there. `python` must have the wheel extra.
set -euo pipefail
cd "$(dirname "$0")/.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

python -m build --quiet --outdir "$work/built"
mkdir -p dist
rm -f dist/fastconv-*
cp "$work"/built/*.tar.gz dist
python -m auditwheel repair --strip -z 9 --wheel-dir dist "$work"/built/*.whl
wheel=$(ls "$PWD"/dist/*-abi3-*.whl)

cp -r docs/examples "$work/examples"
cd "$work"
unset PYTHONPATH
python -m venv clean
clean/bin/pip install --quiet --no-compile "$wheel"
clean/bin/fastconv info
clean/bin/fastconv bench

clean/bin/pip install --quiet "${wheel}[examples]"
clean/bin/python examples/classify_photo.py
clean/bin/python examples/detect_speech.py
clean/bin/python examples/train_digits.py

clean/bin/python -m compileall -q clean/lib/*/site-packages/fastconv
installed=$(du -cb clean/lib/*/site-packages/fastconv* | tail -1 | cut -f1)
most=23000000 # a little over the size in docs/performance.md, so that growth is noticed
echo "wheel: $(wc -c < "$wheel") bytes; installed: $installed bytes, of at most $most"
[ "$installed" -le "$most" ]
