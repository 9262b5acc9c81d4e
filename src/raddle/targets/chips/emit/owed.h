// The signals that a commanding thread owes. Its unit finishes commands in order, and a signal is given once all those
// that came before it have finished. The counts wrap.
typedef struct {
  uint32_t started, finished;  // commands
  uint32_t promised, given;    // signals
  struct { port_counter* counter; uint32_t after; } owed[OWED];
} debts;

INLINE int is_at_least(uint32_t seen, uint32_t count) { return (int32_t)(seen - count) >= 0; }
INLINE int has_room_to_owe(const debts* all) { return all->promised - all->given < OWED; }
INLINE void owe(debts* all, port_counter* counter) {
  all->owed[all->promised % OWED].counter = counter;
  all->owed[all->promised++ % OWED].after = all->started;
}
static uint32_t chip_signal(port_counter* counter);
FUNCTION void pay_what_is_due(debts* all) {
  while (all->given != all->promised && is_at_least(all->finished, all->owed[all->given % OWED].after))
    chip_signal(all->owed[all->given++ % OWED].counter);
}
