"""Writes the stubs of the `taut._native` that this interpreter imports, with nanobind's stubgen."""

import argparse
from pathlib import Path
from types import ModuleType

from nanobind import stubgen

from taut import _native


def restore_exception_modules(module: ModuleType) -> None:
    """Sets each exception's `__module__` to the module that defines it, since stubgen omits those of other modules."""
    for member in vars(module).values():
        if isinstance(member, ModuleType):
            restore_exception_modules(member)
        elif isinstance(member, type) and issubclass(member, Exception):
            member.__module__ = module.__name__


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package_directory", nargs="?", type=Path, default=Path(__file__).parents[1] / "python/taut")
    package_directory = parser.parse_args().package_directory
    for stub in package_directory.glob("_native/*.pyi"):
        stub.unlink()
    restore_exception_modules(_native)
    stubgen.main(["-m", _native.__name__, "-O", str(package_directory), "--recursive", "--include-private", "--quiet"])
    # nanobind omits PathLike's type argument, which mypy's strict mode requires.
    for stub in package_directory.glob("_native/*.pyi"):
        stub.write_text(stub.read_text().replace("os.PathLike", "os.PathLike[str]"))


if __name__ == "__main__":
    main()
