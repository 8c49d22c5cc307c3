// The makes of adapter that the stand-in can pass for.
#pragma once

#include "../common/world.h"

const struct profile *find_profile(const char *name);
