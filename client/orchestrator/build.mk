ORCHESTRATOR := $(BUILD)/ar/orchestrator.a
$(ORCHESTRATOR): $(call objects,client/orchestrator) $(BUILD)/obj/client/orchestrator/core.o
UNIT_ARCHIVES += $(ORCHESTRATOR)

# The core's files call each other by short names, which nothing else may see.
$(BUILD)/obj/client/orchestrator/core.o: $(call objects,client/orchestrator/core)
	@$(LD) -r -o $@ $^
	@objcopy --wildcard --keep-global-symbol='route_*' $@
