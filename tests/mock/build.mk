MOCK_WORKER := $(BUILD)/tests/mock-worker
TEST_PROGRAMS += $(MOCK_WORKER)
TEST_PACKAGES += protobuf-compiler

$(MOCK_WORKER): $(BUILD)/obj/tests/mock/main.o $(call objects,tests/mock) \
                $(BUILD)/obj/worker/slots.o $(COMMON)
	$(link) $(COMMON_LIBS)

.PHONY: chaos bench-routing mock-ready
mock-ready: test-packages
	@$(MAKE) --no-print-directory all venv $(MOCK_WORKER)

chaos: mock-ready
	$(PYTHON) tests/system/chaos.py --build $(BUILD)

bench-routing: mock-ready
	PYTHONPATH=tests/system $(PYTHON) tests/mock/bench_routing.py --build $(BUILD)
