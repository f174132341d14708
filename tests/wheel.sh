#!/bin/sh
# Uses the wheel of dist/ outside the checkout, with NumPy alone and then beside the torch of
# another Python: wheel.sh PYTHON.
set -eu
unset PYTHONPATH
"$1" -m auditwheel show dist/*.whl | tr '\n' ' ' | grep -o 'following platform tag: *"manylinux[^"]*"'
elsewhere=$(mktemp -d)
trap 'rm -rf "$elsewhere"' EXIT
"$1" -m venv --without-pip "$elsewhere"
"$1" -m pip --python "$elsewhere" install --quiet --no-compile dist/*.whl
cd "$elsewhere"
cat > runtime.py <<'END'
def the_only_one():
    (path,) = {line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}
    return path
END

bin/opwright info
bin/opwright bench quant_matmul 256 512 1024 0 1 0 | grep -Fx "Compare success."
bin/python - <<'END'
import importlib.metadata, importlib.resources, numpy as np, opwright as opw, runtime

installed = {package.name for package in importlib.metadata.distributions()}
assert installed == {"numpy", "opwright"}, installed
assert importlib.resources.files(opw).joinpath("testing/templates/report.html.j2").is_file()
assert runtime.the_only_one().endswith("/opwright/lib/libgomp.so.1")
a, one = np.arange(-8, 8, dtype=np.int8).reshape(4, 4), np.ones(4, np.float32)
assert (opw.quant_matmul(a, opw.pack(a), one, one) == a.astype(int) @ a).all()
END

"$1" -c 'import sys; print(*sys.path, sep="\n")' > "$(echo lib/*/site-packages)/torch.pth"
for order in "opwright, torch" "torch, opwright"; do
    OPWRIGHT_VERBOSE=1 bin/python - <<END 2>&1 | tee log
import os, runtime, $order

torch.set_num_threads(3)
x = torch.ones(1 << 22).exp()
threads = os.listdir("/proc/self/task")
assert opwright.prelu(-x, torch.ones(1)).equal(-x)
assert os.listdir("/proc/self/task") == threads
print("$order share", runtime.the_only_one())
END
    grep -qw threads=3 log
    grep -q "^$order share" log
done
