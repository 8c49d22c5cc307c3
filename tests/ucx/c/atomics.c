/* Atomics. */
#include "window.h"

#include <stdlib.h>

/* Returns the old value. For a compare-and-swap, `operand` is the value to compare and `swapped` the new one.
 */
static uint64_t fetch(struct side *side, const struct window *window, size_t size, ucp_atomic_op_t op,
                      uint64_t operand, uint64_t swapped) {
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                  .datatype = ucp_dt_make_contig(size),
                                  .reply_buffer = &swapped};
    CHECK(pair_wait(side, ucp_atomic_op_nbx(side->ep, op, &operand, 1, window->address, window->key,
                                            &params)) == UCS_OK);
    return swapped;
}

static void post(struct side *side, const struct window *window, size_t size, ucp_atomic_op_t op,
                 uint64_t operand) {
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE,
                                  .datatype = ucp_dt_make_contig(size)};
    CHECK(pair_wait(side, ucp_atomic_op_nbx(side->ep, op, &operand, 1, window->address, window->key,
                                            &params)) == UCS_OK);
}

/* Leaves the other side's element at zero. */
static void try_each_operation(struct side *side, const struct window *window, size_t size) {
    const uint64_t top = 1ul << (8 * size - 1);
    CHECK(fetch(side, window, size, UCP_ATOMIC_OP_SWAP, top | 12, 0) == 0);
    CHECK(fetch(side, window, size, UCP_ATOMIC_OP_OR, 10, 0) == (top | 12));
    CHECK(fetch(side, window, size, UCP_ATOMIC_OP_AND, top | 7, 0) == (top | 14));
    CHECK(fetch(side, window, size, UCP_ATOMIC_OP_XOR, 3, 0) == (top | 6));
    CHECK(fetch(side, window, size, UCP_ATOMIC_OP_ADD, top, 0) == (top | 5));
    CHECK(fetch(side, window, size, UCP_ATOMIC_OP_CSWAP, 4, 99) == 5);
    CHECK(fetch(side, window, size, UCP_ATOMIC_OP_CSWAP, 5, 12) == 5);
    post(side, window, size, UCP_ATOMIC_OP_OR, 10);
    post(side, window, size, UCP_ATOMIC_OP_AND, 7);
    post(side, window, size, UCP_ATOMIC_OP_XOR, 3);
    CHECK(fetch(side, window, size, UCP_ATOMIC_OP_SWAP, 0, 0) == 5);
}

/* Each side adds to the other's counter, and to its own by the processor. */
static void update_each_other(bool ignores_errors) {
    enum { UPDATES = 20000 };
    struct side side;
    pair_open(&side, false);
    side.ignores_errors = ignores_errors;
    pair_connect(&side);
    struct window window = window_open(&side, sizeof(uint64_t));
    try_each_operation(&side, &window, sizeof(uint32_t));
    try_each_operation(&side, &window, sizeof(uint64_t));
    pair_meet(&side);
    uint64_t *counter = (uint64_t *)window.bytes;
    for (unsigned update = 0; update < UPDATES; update++) {
        post(&side, &window, sizeof *counter, UCP_ATOMIC_OP_ADD, 1);
        __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED);
    }
    CHECK(pair_flush(&side) == UCS_OK);
    pair_meet(&side);
    CHECK(__atomic_load_n(counter, __ATOMIC_RELAXED) == 2ul * UPDATES);
    window_close(&side, &window);
    pair_finish(&side);
}

SCENARIO(atomics_lose_no_update) {
    update_each_other(true);
}

SCENARIO(atomics_work_with_error_handling) {
    /* UCP's later protocols have none with it, on any transport. */
    setenv("UCX_PROTO_ENABLE", "n", 1);
    update_each_other(false);
}
