"""The Rust core's folders import in one direction."""

import re
from pathlib import Path

CORE = Path(__file__).parents[1] / "rust" / "core" / "src"
# Each imports only those before it. lib.rs says what each is for.
LAYERS = ["error", "sys", "parallel", "io", "source", "layout", "storage", "format", "order"]
LAYERS += ["catalog", "shards", "column", "batch", "pass", "dataset"]


def imports():
    """Each file, its folder, and a folder that it names. Tests may use the whole crate."""
    for path in CORE.rglob("*.rs"):
        parts = path.relative_to(CORE).with_suffix("").parts
        if parts == ("lib",) or "tests" in parts:
            continue
        code = re.sub(r"//.*", "", path.read_text()).partition("mod tests {")[0]
        depth = len(parts) - (parts[-1] == "mod")
        for name in re.findall(rf"(?:crate::|(?:super::){{{depth}}})(\w+|\{{)", code):
            assert name != "{", f"{path}: write one `use` for each folder"
            # lib.rs exports the error types.
            yield "/".join(parts), parts[0], "error" if name[0].isupper() else name


def test_a_folder_imports_only_those_before_it():
    found = list(imports())
    assert {own for _, own, _ in found} >= set(LAYERS[2:])
    assert [(f, other) for f, own, other in found if LAYERS.index(other) > LAYERS.index(own)] == []
