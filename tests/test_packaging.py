import os
import subprocess
import sys
from pathlib import Path

from samples import ct_series, images_in


def test_an_installed_wheel_carries_the_bundles(tmp_path):
    site = tmp_path / "site"
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--target", site, Path(__file__).parents[1]]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    assert len(list(site.glob("ldct_ext/bundles/*/models/model.pt"))) == 2
    assert (site / "ldct_ext/reports/templates/report.html").exists()
    script = "import ldct_ext.bundle.files as b, ldct_ext; print(b.SHIPPED); ldct_ext.denoise('in', 'out', 'cecdm')"
    ct_series(tmp_path / "in")
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}
    )
    assert str(site) in output.decode() and len(images_in(tmp_path / "out")) == 3


def test_help_imports_nothing_heavy():
    script = "import sys, ldct_ext.apps.cli as cli; cli.parser(); print({'torch', 'numpy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
