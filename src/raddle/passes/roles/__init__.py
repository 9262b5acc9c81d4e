"""Passes that give ops to roles, and give each role its own program.

A role is a set of warps, or of workers, with a program of its own. A kernel's loop becomes roles in these steps. Until
step 5 it stays one sequence of ops, each marked with the role that runs it. In the examples at the top of each file,
`load@loader` is a load that the loader runs.

1. The target's own pass marks each op on tiles with a role. `parts` says which ops belong together, and `accesses`
   adds barriers where two threads could touch one element of an array. Ops on scalars get no role: every role that
   needs a scalar computes it again.
2. A tile that another role reads is stashed in the scratchpad: by `cross`, or by a target's own pass.
3. `memory.channels` gives each tile in the scratchpad a ring of slots, which one role fills and others release.
4. `scalars` sends the few scalars that a role cannot compute again.
5. `split` makes a copy of the sequence for each role, and drops from it what the others do.
6. `distribute` wraps each copy in a loop over the work items that its block takes.

Between steps 3 and 4 the target cuts loops into stages. Between steps 4 and 5 it lays out the scratchpad.
"""
