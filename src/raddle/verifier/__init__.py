"""Checks a scheduled program for deadlocks and races, without data. docs/verifier.md says what that covers."""

from raddle.errors import CompileError
from raddle.ir.core import Program
from raddle.verifier.clocks import concurrent_findings
from raddle.verifier.divergence import divergent_barriers
from raddle.verifier.findings import Finding
from raddle.verifier.paths import Path, decisions


def findings(program: Program) -> list[Finding]:
    if divergent := list(divergent_barriers(program)):
        return divergent
    script = decisions(program)
    paths = [Path(role, body, script) for role, body in program.bodies.items()]
    found = [*concurrent_findings(program, paths), *(finding for path in paths for finding in path.findings)]
    return list(dict.fromkeys(found))


def check(program: Program) -> None:
    if firsts := {finding.fault: str(finding) for finding in reversed(findings(program))}:
        reason = "\n".join(["the verifier rejects this schedule, which is a fault in Raddle:", *firsts.values()])
        raise CompileError(reason, program.position)
