"""What a template's syntax tree says about it: the variables that it reads, and the text that it writes."""

from collections.abc import Iterable

from jinja2 import meta, nodes

# These hand the template's variables to code that is not in the tree.
_OPAQUE = (nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends, nodes.Block)


def literals(tree: nodes.Template) -> list[str]:
    strings = [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
    return strings + [node.data for node in tree.find_all(nodes.TemplateData)]


def is_opaque(tree: nodes.Template) -> bool:
    """Whether the template may read more than `variables_read` finds."""
    return any(tree.find(kind) for kind in _OPAQUE)


def variables_read(tree: nodes.Template) -> frozenset[str]:
    """The variables whose values, as passed to the template, can reach an expression.

    Jinja's `find_undeclared_variables` is not enough: it also reports every variable that the template sets inside an
    `if`, such as `content`.
    """
    read: set[str] = set()
    _follow(tree.body, frozenset(), read)
    return frozenset(read & meta.find_undeclared_variables(tree))


def _follow(body: Iterable[nodes.Node], assigned: frozenset[str], read: set[str]) -> frozenset[str]:
    """Add to `read` the variables that `body` may load before it sets them. Return those that every path has set."""
    for node in body:
        match node:
            case nodes.Name(ctx="load") | nodes.NSRef():
                read.update({node.name} - assigned)
            case nodes.If():
                branches = [node, *node.elif_]
                _follow([branch.test for branch in branches], assigned, read)
                paths = [*(branch.body for branch in branches), node.else_]
                assigned = frozenset.intersection(*(_follow(path, assigned, read) for path in paths))
            case nodes.Assign() | nodes.AssignBlock():
                _follow(node.iter_child_nodes(), assigned, read)
                assigned |= _names(node.target)
            case nodes.For():
                _follow([node.iter, *node.else_], assigned, read)
                _follow(node.iter_child_nodes(only=("test", "body")), assigned | _names(node.target), read)
            case nodes.Macro():
                assigned |= {node.name}
                _follow(node.defaults, assigned, read)
                _follow(node.body, assigned | {argument.name for argument in node.args}, read)
            case _:
                _follow(node.iter_child_nodes(), assigned, read)
    return assigned


def _names(target: nodes.Node) -> set[str]:
    return {node.name for node in (target, *target.find_all(nodes.Name)) if isinstance(node, nodes.Name)}
