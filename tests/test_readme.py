import shlex

import quick_start
from support import command


def test_every_code_block_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [language for language, _ in quick_start.blocks()] == ["python", "sh"]
    quick_start.run_python()
    for line in quick_start.blocks()[-1][1].splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "shmstream"
        assert command(*arguments)
