TEST_PROGRAMS += $(BUILD)/tests/mock-worker
TEST_PACKAGES += protobuf-compiler

$(BUILD)/tests/mock-worker: $(BUILD)/obj/tests/mock/main.o $(call objects,tests/mock) \
                            $(BUILD)/obj/worker/slots.o $(COMMON)
	$(link) $(COMMON_LIBS)

.PHONY: chaos
chaos: test-packages
	@$(MAKE) --no-print-directory all venv $(BUILD)/tests/mock-worker
	$(PYTHON) tests/system/chaos.py --build $(BUILD)
