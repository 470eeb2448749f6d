"""Rules that keep the source easy to find one's way in."""

import ast
import graphlib
from collections import Counter, defaultdict
from pathlib import Path

import grimp

SOURCE = Path(__file__).parent.parent / "services"
FILES = [path for path in SOURCE.rglob("*") if path.suffix in (".py", ".c", ".cu", ".cuh") and "_pb2" not in path.name]


def test_no_folder_but_models_has_more_than_20_source_files():
    counts = Counter(path.parent for path in FILES if path.parent.name != "models")
    assert {folder: count for folder, count in counts.items() if count > 20} == {}


def test_there_is_no_import_cycle():
    """Imports inside functions, and those for type checkers, count too."""
    graph = grimp.build_graph("trunkline", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len([*graphlib.TopologicalSorter(imports).static_order()]) > 300  # A cycle raises, and is named.


def test_no_two_public_classes_share_a_name():
    files = defaultdict(list)
    for path in (path for path in FILES if path.suffix == ".py"):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                files[node.name].append(str(path.relative_to(SOURCE)))
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}
