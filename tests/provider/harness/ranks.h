// The processes of a scenario. They meet on a page of shared memory, which needs no descriptors and
// works from any namespace.
#pragma once

#include <stdbool.h>
#include <sys/types.h>

struct node;
struct scenario;

enum { MAX_RANKS = 320, NAME_SIZE = 56, LOSS_PERCENT = 5 };

extern int rank, ranks;

// Forks the ranks and waits for them. Returns the program's exit status. In this one run, the scenario's
// `placement` and `lossy` say what happens, and no longer what may.
int run_ranks(const struct scenario *scenario);

// Waits for every rank that has not ended. Waits keep `node` progressing, unless it is NULL.
void barrier(struct node *node);
// Every rank calls this. Returns whether all have voted yes.
bool all_agree(struct node *node, bool vote);
// Lets one await_turn() of the rank `other` return.
void give_turn(int other);
void await_turn(struct node *node);

// Room for one endpoint name. A rank's main endpoint takes the slot of its number.
char *name_slot(int slot);

pid_t pid_of(int other);
// These return once the signal has taken effect.
void stop_rank(int other);
void resume_rank(int other);
void kill_rank(int other);
// Has the kernel send SIGKILL to this rank after a delay, whatever it is doing by then.
void die_after(double seconds);
void await_stop(struct node *node, int other);
void await_end(struct node *node, int other);
