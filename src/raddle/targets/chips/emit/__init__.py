"""C for machines whose matrix unit works in the scratchpad.

`kernel` writes the file, and `header` what a host includes. `roles` writes each role's function, from these parts:

    loops, vectors    a team's statements, as loops over vectors
    commands          the copies and products that a commanding role starts
    sync              channels, and meetings of workers
    arithmetic        elementwise ops and conversions
    addresses         where elements lie, in arrays and in the scratchpad

The text calls what `lanes.h` and `channels.h` define, and those call the port that `port.h` declares.
"""
