import os
import subprocess
import sys
import zipfile

from hatchling.builders.wheel import WheelBuilder

from tests.commands import ROOT


def test_the_wheel_holds_every_module_and_finds_its_configs(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    for source, packed in (
        (ROOT / "src/orthores", "orthores"),
        (ROOT / "configs", "orthores/configs"),
    ):
        files = [p for p in source.rglob("*.*") if p.is_file() and p.suffix != ".pyc"]
        lost = [
            p for p in files if not (tmp_path / "site" / packed / p.relative_to(source)).exists()
        ]
        assert files and not lost

    code = "from orthores.config.reading import find_config as f;"
    code += "print(f('configs/quickstart.yaml'))"
    found = subprocess.check_output(
        [sys.executable, "-c", code],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        text=True,
    )
    assert found.strip() == str(tmp_path / "site/orthores/configs/quickstart.yaml")
