"""Each module of the environments and the server code can be read without the ones that import it."""

from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


def test_no_modules_import_each_other_even_for_types_or_inside_a_function():
    graph = grimp.build_graph("grpo_course", exclude_type_checking_imports=False, cache_dir=None)
    ours = {name for name in graph.modules if name.startswith(("grpo_course.envs", "grpo_course.remote"))}
    imports = {name: graph.find_modules_directly_imported_by(name) & ours for name in ours}
    assert "grpo_course.envs.supply.drawing" in imports["grpo_course.envs.supply.env"]  # a lazy one is seen
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as circle:
        pytest.fail(" is imported by ".join(circle.args[1]))
