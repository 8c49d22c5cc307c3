// Asks the fabric for faults.
#include <unistd.h>

#include "../common/calls.h"

static void call_for_each(struct standin_device device, enum call_kind kind, int which, int value) {
    MUST(enter_world() && !world->is_modelled);
    int connection = connect_to_fabric(), found = 0;
    MUST(connection >= 0);
    for (int host = 0; host < world->host_count; host++)
        for (int index = 0; index < world->adapter_counts[host]; index++) {
            if ((device.host != STANDIN_EVERY && device.host != host) ||
                (device.adapter != STANDIN_EVERY && device.adapter != index))
                continue;
            struct call call = {kind, &world->adapters[host][index], .which = which, .value = value};
            make_call(connection, call);
            found++;
        }
    close(connection);
    if (found == 0)
        give_up("host %d has no adapter %d", device.host, device.adapter);
}

void standin_set(struct standin_device device, enum standin_condition condition, int value) {
    MUST(condition < STANDIN_CONDITIONS);
    call_for_each(device, SET_CONDITION, condition, value);
}

void standin_change(struct standin_device device, enum standin_change change) {
    call_for_each(device, MAKE_CHANGE, change, 0);
}

void standin_raise(struct standin_device device, enum ibv_event_type event, enum ibv_qp_type type) {
    call_for_each(device, RAISE_EVENT, event, type);
}
