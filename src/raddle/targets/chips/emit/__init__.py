"""C for machines whose matrix unit works in the scratchpad.

`kernel` writes the file, `header` what a host includes, and `threads` how a launch starts. `roles` writes each role's
function, or `resumable` if the role must share a thread, from these parts:

    loops, vectors    a team's statements, as loops over vectors
    commands          the copies and products that a commanding role starts
    sync              channels, and meetings of workers
    arithmetic        elementwise ops and conversions
    addresses         where elements lie, in arrays and in the scratchpad

The text calls what the headers in `prelude` define. In portable C, those call the port that `port.h` declares. With a
chip's own instructions, they are from the folder of that chip too.
"""
