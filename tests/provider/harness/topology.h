// Further links and routers between the hosts of ranks 0 and 1. Both ranks call each of these before they
// open an endpoint.
#pragma once

enum ip_version { IPV4, IPV6 };
// The spare host of WITH_A_THIRD_HOST.
enum { ROUTER = 2 };

// Takes both hosts off the switch. Each gets a new eth0 in a subnet of its own, and a default route through
// ROUTER, whose interfaces towards them are side0 and side1.
void add_router(enum ip_version version, int mtu);
// Valid until the next call.
const char *subnet_of_side(enum ip_version version, int side);

// Joins the hosts by a cable between two interfaces of this name, in 203.0.113.0/24. They are listed before
// eth0, and report the same 10 Gbit/s.
void add_second_link(const char *name);
// The same, but they report this speed. They hand their packets to an interface called CABLE, which is the
// one to limit or count on. Skips the scenario where there are no tap devices.
void add_second_link_of_speed(const char *name, int megabits);
#define CABLE "cable"

// Adds an interface without an address, on the same switch as eth0.
void add_card_on_the_switch(const char *name);
