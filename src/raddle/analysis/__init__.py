"""Facts about programs, which passes, emitters and checks ask for. Nothing here changes a program."""
