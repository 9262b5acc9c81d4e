"""Checks a scheduled program for deadlocks and races, without data. docs/verifier.md says what that covers.

1. `divergence.py` checks that all the parties to a synchronisation reach it under the same control.
2. `script.py` decides how often each loop runs, and which way each branch goes.
3. `paths.py` lists the steps that each role then takes, and finds the faults that one role shows by itself.
4. `agents.py` runs the paths side by side, with the vector clocks of `clocks.py`, and finds the faults between roles.
"""

from raddle.errors import CompileError
from raddle.ir.core import Program
from raddle.verifier.agents import concurrent_findings
from raddle.verifier.divergence import divergent_barriers
from raddle.verifier.findings import Finding
from raddle.verifier.paths import Path
from raddle.verifier.script import write_script


def findings(program: Program) -> list[Finding]:
    """The faults in a scheduled program, each once."""
    divergent = list(divergent_barriers(program))
    if divergent:  # the other checks take it that the roles keep together
        return divergent
    script = write_script(program)
    paths = [Path(role, body, script) for role, body in program.bodies.items()]
    found = concurrent_findings(program, paths)
    for path in paths:
        found += path.findings
    return list(dict.fromkeys(found))


def check(program: Program) -> None:
    """Refuses a scheduled program that has a fault, with the first finding of each kind."""
    firsts = {finding.fault: str(finding) for finding in reversed(findings(program))}
    if firsts:
        reason = "\n".join(["the verifier rejects this schedule, which is a fault in Raddle:", *firsts.values()])
        raise CompileError(reason, program.position)
