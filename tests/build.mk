# Each tests/unit/NAME_test.c is a cmocka program, run from the top of the checkout. It may use
# anything in UNIT_ARCHIVES and UNIT_LIBS, which the other build.mk files fill.
UNIT_TESTS := $(patsubst tests/unit/%.c,$(BUILD)/tests/%,$(wildcard tests/unit/*_test.c))
SUPPORT := $(BUILD)/ar/test-support.a
$(SUPPORT): $(call objects,tests/support)

.SECONDEXPANSION:
$(BUILD)/tests/%_test: $(BUILD)/obj/tests/unit/%_test.o $(SUPPORT) $$(UNIT_ARCHIVES) $(COMMON)
	@echo "  LD  $@"; mkdir -p $(@D)
	@$(CC) $(LDFLAGS) -o $@ $< -Wl,--start-group $(filter %.a,$^) -Wl,--end-group \
	    $(UNIT_LIBS) $(COMMON_LIBS) -lcmocka

.PHONY: test test-sanitized test-unit test-system
test: test-packages
	@$(MAKE) --no-print-directory all $(UNIT_TESTS) lint $(CHECKS)
	@$(MAKE) --no-print-directory test-unit
	@$(MAKE) --no-print-directory test-system

# The unit and system tests again, under ASan and UBSan.
SANITIZED := BUILD=$(BUILD)/sanitized OPTIMIZE='-O1 -g1' \
             SANITIZE='-fsanitize=address,undefined -fno-sanitize-recover=all'
test-sanitized: test-packages
	@$(MAKE) --no-print-directory $(SANITIZED) test-unit
	@$(MAKE) --no-print-directory $(SANITIZED) test-system

test-unit: $(UNIT_TESTS)
	@set -e; for test in $^; do $$test; done

# The tests mostly wait, so three at once suit even two cores. Under sanitizers they mostly compute.
PYTEST_FLAGS ?= $(if $(SANITIZE),--timeout 900,-n 3)
test-system: all venv $$(TEST_PROGRAMS)
	$(PYTHON) -m pytest -q --build=$(BUILD) $(PYTEST_FLAGS)
