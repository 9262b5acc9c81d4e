"""The shipped kernels: nothing but tile code, in the public language.

Take care when you rename things here. A channel is named after the array that it loads, or after the first variable
to which its tile is assigned, and users' schedules refer to channels by name. A tuple's items are named
`parameter_field`. So a kernel takes its arrays one by one, and gathers those that travel together in its first lines.
A tile that is only passed to a function, or kept in a field, gets no name from that. The kernels' own names and their
parameters' names are in the generated code too.
"""
