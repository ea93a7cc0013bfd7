"""Prints the control flow of a Python file as JSON, for src/report/source.c.

The build embeds this program in the command. It only parses the file, and never runs it. Each entry
is [kind, line, first, last, code, flags]: the statement at `line` governs the lines from `first` to
`last`.
"""

import ast
import json
import re
import sys

TESTS_RANK, IS_CONSTANT, IS_PERIODIC = 1, 2, 4
MAX_CODE = 120
RANK = re.compile(
    r"rank(?![a-z])|is_main|main_process|is_global_zero|is_master|master_process|is_leader"
    r"|is_primary|is_chief|process_index|process_zero",
    re.IGNORECASE,
)
# A test of only these comes out the same on all ranks.
CONSTANT = re.compile(
    r"__name__|is_initialized|is_available|is_dist|distributed$|world_size|num_processes|^(use_)?ddp$"
)
EXITS = {ast.Break: "break", ast.Continue: "continue", ast.Return: "return"}
EXIT_CALL = re.compile(r"(sys\.)?exit|quit|(os\.)?_exit|SystemExit")


def name_of(node: ast.AST) -> str:
    node = node.func if isinstance(node, ast.Call) else node
    return str(getattr(node, "id", None) or getattr(node, "attr", ""))


def is_literal(node: ast.AST) -> bool:
    return isinstance(node.operand if isinstance(node, ast.UnaryOp) else node, ast.Constant)


def is_fixed_range(node: ast.AST) -> bool:
    return (
        isinstance(node, ast.Call) and name_of(node) == "range" and all(map(is_literal, node.args))
    )


def may_exit_cleanly(statement: ast.Expr | ast.Raise) -> bool:
    node = statement.value if isinstance(statement, ast.Expr) else statement.exc
    if node is None or not EXIT_CALL.fullmatch(ast.unparse(getattr(node, "func", node))):
        return False
    return not any(
        getattr(code, "value", 0) for code in getattr(node, "args", []) if is_literal(code)
    )


class Outline:
    def __init__(self, tree: ast.Module):
        self.entries: list[tuple[str, int, int, int, str, int]] = []
        self.aliases: set[str] = set()  # variables that hold the rank, or a test of it
        for node in ast.walk(tree):
            if isinstance(node, ast.Assign) and self.is_rank(node.value):
                self.aliases.update(each.id for each in node.targets if isinstance(each, ast.Name))
        for node in ast.walk(tree):
            self.add_statement(node)

    def is_rank(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Compare):
            return not self.is_constant(node) and self.is_rank(node.left)
        if isinstance(node, ast.Call) and name_of(node) in ("int", "get", "getenv") and node.args:
            return self.is_rank(node.args[0])
        if isinstance(node, ast.Subscript):
            return self.is_rank(node.slice) and isinstance(node.slice, ast.Constant)
        if isinstance(node, ast.Constant):
            return node.value in ("RANK", "LOCAL_RANK")
        return name_of(node) in self.aliases or bool(RANK.search(name_of(node)))

    def is_constant(self, node: ast.AST) -> bool:
        if isinstance(node, ast.BoolOp):
            return all(map(self.is_constant, node.values))
        if isinstance(node, ast.UnaryOp):
            return self.is_constant(node.operand)
        if isinstance(node, ast.Compare):
            # A rank of -1 means, on every rank, that the job is not distributed.
            is_flag = RANK.search(name_of(node.left)) and ast.unparse(node.comparators[0]) == "-1"
            return bool(is_flag) or all(map(self.is_constant, [node.left, *node.comparators]))
        return is_literal(node) or bool(CONSTANT.search(name_of(node)))

    def tests_rank(self, node: ast.AST) -> bool:
        if self.is_constant(node):
            return False
        if isinstance(node, ast.Call | ast.Subscript | ast.Attribute | ast.Name):
            return self.is_rank(node)
        return any(map(self.tests_rank, ast.iter_child_nodes(node)))

    def add(self, kind: str, line: int, body: list[ast.stmt], code: str, flags: int = 0) -> None:
        if body:
            code = code if len(code) <= MAX_CODE else code[:MAX_CODE] + "..."
            code = code.encode(errors="backslashreplace").decode()
            self.entries.append((kind, line, body[0].lineno, body[-1].end_lineno or 0, code, flags))

    def add_branches(self, node: ast.If) -> None:
        flags = TESTS_RANK * self.tests_rank(node.test) | IS_CONSTANT * self.is_constant(node.test)
        flags |= IS_PERIODIC * any(isinstance(each, ast.Mod) for each in ast.walk(node.test))
        code = f"if {ast.unparse(node.test)}:"
        self.add("if", node.lineno, node.body, code, flags)
        self.add("else", node.lineno, node.orelse, code, flags)

    def add_statement(self, node: ast.AST) -> None:
        if isinstance(node, ast.If):
            self.add_branches(node)
        elif isinstance(node, ast.For | ast.AsyncFor):
            head = ast.For(node.target, node.iter, [ast.Pass()], [], lineno=0)
            code = ast.unparse(head).partition("\n")[0]
            self.add("for", node.lineno, node.body, code, IS_CONSTANT * is_fixed_range(node.iter))
        elif isinstance(node, ast.While):
            flags = IS_CONSTANT * is_literal(node.test)
            self.add("while", node.lineno, node.body, f"while {ast.unparse(node.test)}:", flags)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            self.add("def", node.lineno, node.body, node.name)
            for mark in node.decorator_list:
                if re.search(r"rank_zero|rank_?0|main_process|master_only", name_of(mark)):
                    self.add("if", mark.lineno, node.body, f"@{ast.unparse(mark)}", TESTS_RANK)
        elif isinstance(node, ast.Try):
            for handler in node.handlers:
                if not any(isinstance(each, ast.Raise) for each in handler.body):
                    code = f"except {ast.unparse(handler.type)}:" if handler.type else "except:"
                    self.add("except", handler.lineno, node.body, code)
        elif isinstance(node, ast.Break | ast.Continue | ast.Return):
            self.add(EXITS[type(node)], node.lineno, [node], EXITS[type(node)])
        elif isinstance(node, ast.Expr | ast.Raise) and may_exit_cleanly(node):
            self.add("exit", node.lineno, [node], ast.unparse(node))


if __name__ == "__main__":
    with open(sys.argv[1], "rb") as file:
        json.dump(Outline(ast.parse(file.read())).entries, sys.stdout)
