"""What a check found."""

from dataclasses import dataclass, field


@dataclass
class Findings:
    problems: list[dict[str, str]] = field(default_factory=list)
    passed: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was not checked, or is worth knowing

    def problem(self, check: str, problem: str, remedy: str) -> None:
        """Keep the first problem of each check: later ones are mostly its echoes."""
        if not self.failed(check):
            self.problems.append({"check": check, "problem": problem, "remedy": remedy})

    def failed(self, check: str) -> bool:
        return any(problem["check"] == check for problem in self.problems)

    def pass_unless_failed(self, check: str, detail: str) -> None:
        if not self.failed(check):
            self.passed.append(f"{check}: {detail}")
