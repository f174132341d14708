/* opwright-bench: checks and times any op of the registry. `opwright bench` is the same code. */
#ifndef OW_TOOLS_BENCH_COMMAND_H
#define OW_TOOLS_BENCH_COMMAND_H

/* Returns the exit status. */
int bench_command(int argc, char **argv);

#endif
