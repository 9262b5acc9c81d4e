"""Plans, for people to read.

report.py gives what the compiler chose as plain data, and tables.py shows that in a terminal. timeline.py writes a
timeline as a page or a trace, with the bars that spans.py makes of it. slots.py follows slots from role to role.
"""
