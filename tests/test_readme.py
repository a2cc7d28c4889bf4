import re
from pathlib import Path


def test_the_quick_start_runs(tmp_path, monkeypatch):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(code, names)
    assert (len(names["loader"]), names["tokens"].shape) == (32, (8, 512))
    names.clear()
