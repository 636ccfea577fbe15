"""An import-linter contract that lists what is allowed, so that a new import fails until it is listed."""

from importlinter import Contract, ContractCheck, fields, output


class OnlyImports(Contract):
    modules = fields.SetField(subfield=fields.StringField())
    allowed = fields.SetField(subfield=fields.StringField())

    def check(self, graph, verbose):
        strays = [f"{name} does not exist" for name in self.modules - graph.modules] + [
            f"{module} imports {imported}"
            for module in sorted(graph.modules)
            if _within(module, self.modules)
            for imported in sorted(graph.find_modules_directly_imported_by(module))
            if not _within(imported, self.modules | self.allowed)
        ]
        return ContractCheck(kept=not strays, metadata={"strays": strays})

    def render_broken_contract(self, check):
        for stray in check.metadata["strays"]:
            output.print_error(stray)


def _within(module, packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)
