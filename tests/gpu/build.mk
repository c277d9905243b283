.PHONY: check-kernels
CHECKS += check-kernels

ifneq ($(HAVE_CUDA),)
$(BUILD)/obj/tests/gpu/compile_kernels.o: CFLAGS += -fopenmp
$(BUILD)/tests/gpu/compile_kernels: $(BUILD)/obj/tests/gpu/compile_kernels.o $(COMMON) \
    $(addprefix $(BUILD)/obj/,kernels/cuda/compiler.o kernels/cuda/driver.o kernel_sources.o)
	$(link) -fopenmp -ldl $(COMMON_LIBS)

# `make check-kernels KERNEL=norm.cu` compiles one file.
check-kernels: $(BUILD)/tests/gpu/compile_kernels
	@$< $(BUILD)/cubins $(KERNEL)
else
check-kernels:
	@echo "kernels not compiled: there is no CUDA toolkit"
endif
