/* Virgo's boot ROM jumps to 0x80000000. */
SECTIONS {
  . = 0x80000000;
  .text : { *(.init) *(.text*) *(.rodata*) *(.srodata*) }
  .data : { *(.sdata*) *(.data*) *(.sbss*) *(.bss*) }
}
