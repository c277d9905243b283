ORCHESTRATOR := $(BUILD)/ar/orchestrator.a
$(ORCHESTRATOR): $(call objects,client/orchestrator client/orchestrator/core)
UNIT_ARCHIVES += $(ORCHESTRATOR)
