/* Both loops vectorise, since --touch runs them inside the timing. */
#include "payload.h"

#include "support.h"

#include <string.h>

enum { WORD = sizeof(uint64_t) };
static const uint64_t step = 0x0101010101010103;

static uint64_t first_word(uint64_t seed) {
    uint64_t spread = seed * 0x9e3779b97f4a7c15;
    return spread ^ (spread >> 32);
}

uint64_t payload_word(uint64_t seed, size_t index) {
    return first_word(seed) + index * step;
}

void payload_write(char *buffer, size_t size, uint64_t seed) {
    uint64_t word = first_word(seed);
    for (size_t index = 0; index < size / WORD; index++, word += step)
        memcpy(buffer + index * WORD, &word, WORD);
    uint64_t last = word;
    if (size % WORD)
        memcpy(buffer + size - size % WORD, &last, size % WORD);
}

void payload_check(const char *buffer, size_t size, uint64_t seed) {
    uint64_t word = first_word(seed);
    uint64_t difference = 0;
    for (size_t index = 0; index < size / WORD; index++, word += step) {
        uint64_t found;
        memcpy(&found, buffer + index * WORD, WORD);
        difference |= found ^ word;
    }
    uint64_t last = word;
    if (difference || (size % WORD && memcmp(buffer + size - size % WORD, &last, size % WORD) != 0))
        quit(STATUS_FAILED, "a message of %zu bytes arrived with the wrong contents", size);
}
