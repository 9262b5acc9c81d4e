"""What the emitters of all targets share: lines and names (`text`), addresses (`arrays`) and loops (`control`)."""
