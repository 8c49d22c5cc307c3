#include "window.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

struct card {
    uint64_t address;
    char key[512];
};

struct window window_open(struct side *side, size_t size) {
    struct window window = {.bytes = calloc(size, 1)};
    const ucp_mem_map_params_t params = {.field_mask =
                                             UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                         .address = window.bytes,
                                         .length = size};
    CHECK(window.bytes && ucp_mem_map(side->context, &params, &window.handle) == UCS_OK);
    struct card card = {.address = (uintptr_t)window.bytes};
    void *key = NULL;
    size_t length = 0;
    CHECK(ucp_rkey_pack(side->context, window.handle, &key, &length) == UCS_OK && length <= sizeof card.key);
    memcpy(card.key, key, length);
    ucp_rkey_buffer_release(key);
    CHECK(send(side->socket, &card, sizeof card, 0) == sizeof card);
    while (recv(side->socket, &card, sizeof card, MSG_DONTWAIT) != sizeof card)
        ucp_worker_progress(side->worker);
    window.address = card.address;
    CHECK(!side->ep || ucp_ep_rkey_unpack(side->ep, card.key, &window.key) == UCS_OK);
    return window;
}

void window_unmap(struct side *side, struct window *window) {
    CHECK(!window->handle || ucp_mem_unmap(side->context, window->handle) == UCS_OK);
    window->handle = NULL;
}

void window_close(struct side *side, struct window *window) {
    window_unmap(side, window);
    if (window->key)
        ucp_rkey_destroy(window->key);
    free(window->bytes);
}

ucs_status_ptr_t window_put(struct side *side, const struct window *window, size_t offset, const void *bytes,
                            size_t size) {
    return ucp_put_nbx(side->ep, bytes, size, window->address + offset, window->key,
                       &(ucp_request_param_t){0});
}

ucs_status_ptr_t window_get(struct side *side, const struct window *window, size_t offset, void *bytes,
                            size_t size) {
    return ucp_get_nbx(side->ep, bytes, size, window->address + offset, window->key,
                       &(ucp_request_param_t){0});
}
