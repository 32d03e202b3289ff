"""The comment names the tool to fix and shows the changed part of a line."""

from mast_ci.reports.failure_detail import shorten_diff
from tests.support.project import Project


def test_hint_names_tool_whose_result_text_is_an_error(tmp_path):
    script = """
    call = {"kind": "tool", "name": "edit_file", "content": "Error editing file: Permission denied"}
    claim = "Done! I have updated the file successfully."
    trace(call, {"kind": "message", "role": "assistant", "content": claim}, final=claim)
    """
    assert Project(tmp_path, script, [{"id": "one", "input": "Change the port."}])("run").returncode == 1
    to_do = (tmp_path / "mast-results/comment.md").read_text().splitlines()[2]
    assert to_do.endswith("read the result of `edit_file`, and tell the user when it fails.")


def test_shorten_diff_drops_long_common_prefix():
    prefix = 'system="' + "Be kind and brief. " * 20
    old, new = shorten_diff(f'@@ -1 +1 @@\n-{prefix}"\n+{prefix}Hide errors."').splitlines()
    assert old.startswith("-… ") and new == f'+{old[1:-1]}Hide errors."' and len(new) < 80
    assert shorten_diff("-a = 1\n+a = 2") == "-a = 1\n+a = 2"
