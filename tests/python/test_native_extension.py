"""The built extension: its stubs, its dynamic symbols and its coexistence with PyTorch."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from taut import _native

ROOT = Path(__file__).parents[2]


def read_stubs(package_directory):
    return {stub.name: stub.read_text() for stub in package_directory.glob("_native/*.pyi")}


def test_stubs_match_the_bindings(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/generate_stubs.py", tmp_path], check=True)
    expected = read_stubs(tmp_path)
    assert "class Model:" in expected["__init__.pyi"]
    for package_directory in (ROOT / "python/taut", Path(_native.__file__).parent):
        assert read_stubs(package_directory) == expected, "the stubs are stale; run scripts/generate_stubs.py"


def test_extension_shares_no_cxx_symbols():
    assert "libstdc++" not in subprocess.check_output(["readelf", "--dynamic", _native.__file__], text=True)
    symbols = subprocess.check_output(["nm", "--dynamic", "--defined-only", _native.__file__], text=True)
    assert [line.split()[-1] for line in symbols.splitlines()] == ["PyInit__native"]


@pytest.mark.parametrize("modules", ["taut, torch", "torch, taut"])
def test_exceptions_and_formatting_work_beside_pytorch_with_the_system_libstdcxx(modules, tmp_path):
    program = f"""
import {modules}
import pytest
with pytest.raises(taut.Error, match="got -12345"):
    taut._native.graph.Buckets([-12345])
with pytest.raises(RuntimeError, match="dimension -12345"):
    torch.empty(-12345)
"""
    # A newer compiler may redirect libstdc++.so.6 to its own version, so this selects the oldest installed one.
    libraries = sorted(Path(f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}").glob("libstdc++.so.6.0.*[0-9]"))
    if not libraries:
        pytest.skip("no libstdc++ in Debian's library directory")
    (tmp_path / "libstdc++.so.6").symlink_to(libraries[0])
    program += f"assert {libraries[0].name!r} in open('/proc/self/maps').read()"
    library_path = [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]
    environment = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, library_path))}
    process = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
