// Assertions, clocks and seeded randomness.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "../../c/check.h"

#define KIB ((size_t)1024)
#define MIB (1024 * KIB)
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

// The exit status that tells the driver this machine cannot run the scenario.
enum { EXIT_SKIP = 77 };

// Ends the scenario with that status. fail() instead prints its reason, the current note and the call stack.
_Noreturn void skip(const char *missing);
// Records which case of a loop this thread is in, for fail() to print.
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));

void check_contains(const char *text, const char *part);

// Zeroed memory, never NULL.
void *allocate(size_t count, size_t size);

double now(void);
void sleep_for(double seconds);

// Runs a polling loop that shares the processor and fails once the scenario's time is up.
#define WHILE_WAITING(condition) for (unsigned polls = 1; (condition); relax(polls++, #condition))
void relax(unsigned polls, const char *condition);
// Waits fail once `seconds` have passed from now, and sleep for at most `nap` seconds at a time.
void set_patience(double seconds, double nap);
void nap_every(unsigned polls);

uint64_t mix(uint64_t value);
// Every rank starts with the same sequence, so ranks that draw alike agree without talking.
uint64_t random_below(uint64_t bound);
void seed_random(uint64_t seed);
