# Each kernel set is compiled for its own instructions, and chosen at run time.
ifneq ($(filter x86_64-%,$(shell $(CC) -dumpmachine)),)
AVX512_FLAGS := -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma
# With AVX-512, GCC 12 fails to lift the poison from a local as it comes into scope.
AVX512_FLAGS += $(if $(SANITIZE),-fno-sanitize-address-use-after-scope)
$(BUILD)/obj/kernels/cpu/set_avx2.o: CFLAGS += -mavx2 -mfma -mtune=haswell
$(BUILD)/obj/kernels/cpu/set_avx512.o: CFLAGS += $(AVX512_FLAGS)
$(BUILD)/obj/kernels/cpu/set_avx512_bf16.o: CFLAGS += $(AVX512_FLAGS) -mavx512bf16
$(BUILD)/obj/kernels/cpu/set_amx.o: CFLAGS += -mamx-tile -mamx-bf16
endif

# The driver of scripts/bench_cpu.py.
CHECKS += $(BUILD)/tests/bench_cpu
.SECONDEXPANSION:
$(BUILD)/tests/bench_cpu: $(BUILD)/obj/scripts/bench_cpu.o $$(WORKER) $(COMMON)
	$(link) $(WORKER_LIBS) $(COMMON_LIBS)
