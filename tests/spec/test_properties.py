import json
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mast_ci.spec.source import SourceFile
from mast_ci.spec.system import AgentLink, build_adjacency_list, find_cycles, find_reachable
from mast_ci.spec.tree import parse_json_tree
from tests.support.specs import VALID_SYSTEMS, invoke_cli, write_files

NAMES = st.sampled_from("abcdef")
VALUES = st.recursive(
    st.none() | st.text(), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=15
)


def convert_to_python(node):
    if isinstance(node.value, dict):
        return {key: convert_to_python(child) for key, child in node.value.items()}
    return [convert_to_python(child) for child in node.value] if isinstance(node.value, list) else node.value


@given(VALUES, st.sampled_from([None, 1, "\t"]))
def test_json_tree_preserves_data_and_key_lines(data, indent):
    source = SourceFile(Path("x.json"), json.dumps(data, indent=indent))
    tree = parse_json_tree(source)
    assert convert_to_python(tree) == data
    for node in tree.walk_containers():
        assert all(
            json.dumps(key) in source.lines[child.location.line - 1] for key, child in node.entries.items()
        )


@given(st.lists(st.builds(AgentLink, NAMES, NAMES)))
def test_find_cycles_returns_strongly_connected_components(links):
    adjacency = build_adjacency_list(links)
    reachable = {name: set(find_reachable(targets, adjacency)) for name, targets in adjacency.items()}
    groups = {
        frozenset(b for b in reachable[a] if a in reachable.get(b, ()))
        for a in reachable
        if a in reachable[a]
    }
    assert sorted(map(sorted, find_cycles(links))) == sorted(map(sorted, groups))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=80)
@given(st.sampled_from(sorted(VALID_SYSTEMS)), st.data())
def test_mutated_definition_returns_verdict_or_error(name, data):
    files = VALID_SYSTEMS[name][0]
    write_files(files)
    path = Path(data.draw(st.sampled_from(sorted(files))))
    tokens = path.read_text().split(" ")
    index = data.draw(st.integers(0, len(tokens) - 1))
    tokens[index] = data.draw(
        st.sampled_from(["", "[]", "{}", "null\n", "7,", "*x,", '""', "[[a]]\n", "{a: b}\n"])
    )
    path.write_text(" ".join(tokens))
    result = invoke_cli("spec", path)
    assert result.exit_code in (0, 1) or result.output.startswith("error: ")
