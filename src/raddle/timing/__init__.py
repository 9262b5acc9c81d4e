"""Where a kernel's time goes: by the machine's model, or by clock stamps on the hardware.

Both give a `Timeline` (timeline.py). The model (model.py) runs each track of one block (tracks.py) through a sample of
its loops' steps (loops.py, sampling.py, nests.py), and scales that up to the launch (scaling.py). What each op costs is
the target's to say, in its own timing.py. A profile stamps the clock at the places that stamps.py picks.
"""
