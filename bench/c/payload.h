/* Writes and checks message contents that differ in every word, and from one seed to the next. */
#pragma once

#include <stddef.h>
#include <stdint.h>

uint64_t payload_word(uint64_t seed, size_t index);

void payload_write(char *buffer, size_t size, uint64_t seed);

/* Reads every byte, and fails unless payload_write made them from the same seed. */
void payload_check(const char *buffer, size_t size, uint64_t seed);
