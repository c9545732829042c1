import ast

from support import ROOT

MAX_ANY_PARAMETERS = 39


def test_few_parameters_are_annotated_any():
    """`Any` turns mypy off for a value. Name the type, or use `object` for a value that is about to be checked."""
    folders = [ROOT / "examples", *(path.parent for path in ROOT.glob("*/__init__.py"))]
    files = [*ROOT.glob("*.py"), *(file for folder in folders for file in folder.rglob("*.py"))]
    found = [
        f"{file.relative_to(ROOT)}:{node.lineno} {node.arg}"
        for file in files
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.arg) and node.annotation and ast.unparse(node.annotation) == "Any"
    ]
    assert len(files) > 100 and len(found) <= MAX_ANY_PARAMETERS, "\n".join(found)
