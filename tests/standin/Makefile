# Builds the stand-in. scripts/standin runs this, and says where the products go in OUT.

CFLAGS := -std=gnu11 -D_GNU_SOURCE -O2 -g -Wall -Wextra -Werror -fPIC -pthread
# The calls between the library's files are on the data path of the modelled benchmark.
CFLAGS += -flto=auto -fno-semantic-interposition

objects = $(patsubst %.c,$(OUT)/objects/%.o,$(wildcard $(addsuffix /*.c,$1)))
# A program that is running keeps its file.
link = $(CC) $(CFLAGS) $(filter %.o %.so %.so.1,$^) -o $@.new $1 && mv $@.new $@
library = -shared -Wl,-z,defs,-soname,$(@F),--version-script,$(filter %.map,$^)

all: $(OUT)/fabric $(OUT)/libstandin.so $(OUT)/lib/libibverbs.so.1

$(OUT)/fabric: $(call objects,fabric control common)
	$(call link)

$(OUT)/libstandin.so: $(call objects,control common) control/libstandin.map
	$(call link,$(library))

$(OUT)/lib/libibverbs.so.1: $(call objects,verbs common) verbs/libibverbs.map
	mkdir -p $(@D)
	$(call link,$(library))

$(OUT)/objects/%.o: %.c Makefile $(wildcard *.h */*.h)
	mkdir -p $(@D)
	$(CC) $(CFLAGS) -c $< -o $@
