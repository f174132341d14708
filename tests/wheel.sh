#!/bin/sh
# Builds an sdist and from it a wheel, both into dist/, and uses the wheel in an empty environment
# outside the checkout: wheel.sh PYTHON.
set -eu
unset PYTHONPATH
rm -rf dist
elsewhere=$(mktemp -d)
trap 'rm -rf "$elsewhere"' EXIT
# The sdist is unpacked in TMPDIR. With the folders of `make package`, ccache knows its objects.
TMPDIR=$elsewhere CCACHE_BASEDIR=$elsewhere \
    "$1" -m build --no-isolation --config-setting build-dir=build/wheel --outdir dist . > /dev/null

"$1" -m venv "$elsewhere"
"$elsewhere/bin/pip" install --quiet --disable-pip-version-check dist/*.whl
cd "$elsewhere"
bin/opwright info
bin/opwright bench quant_matmul 256 512 1024 0 1 0 | grep -Fx "Compare success."
bin/python - <<'END'
import importlib.metadata, importlib.resources, numpy as np, opwright as opw

installed = {package.name for package in importlib.metadata.distributions()}
assert installed - {"pip", "setuptools"} == {"numpy", "opwright"}, installed
assert importlib.resources.files(opw).joinpath("testing/templates/report.html.j2").is_file()
a, one = np.arange(-8, 8, dtype=np.int8).reshape(4, 4), np.ones(4, np.float32)
assert (opw.quant_matmul(a, opw.pack(a), one, one) == a.astype(int) @ a).all()
END
